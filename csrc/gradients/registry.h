// The module's parameters, frozen ones included. An *id* is local, and given on first sight. An
// *index* is the same on every rank. A parameter counts as *new* if it takes gradients and the
// ranks have not yet agreed on it, or on its present dtype, shape and device.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "gradients/parameter.h"
#include "schedule/channel.h"
#include "schedule/experts.h"
#include "schedule/layout.h"

namespace flexreduce {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

class Registry {
 public:
  // The first parameters are indexed by position. One with no name only fills the index of an
  // expert that this rank lacks, and has no id.
  Registry(const NamedTensors& parameters, Experts experts,
           std::optional<c10::ScalarType> reduce_dtype);

  // Matches by object, then by name. One that is missing stays, since it may still be in a graph.
  void update(const NamedTensors& parameters);
  const std::vector<int>& removed_ids() const { return removed_ids_; }
  // Other ranks may still train such a parameter, and no `zero_grad` reaches its placeholder.
  void clear_gradients_of_freed();
  void check_signatures();
  // `autograd.grad` may return one tensor for several parameters, or an expanded one. The means can
  // differ where such gradients are equal on this rank, so each gets memory of its own.
  void copy_overlapping_gradients();

  bool has_new_parameters() const;
  // Null unless an expert is new. The ranks agree on those only once, when the module is wrapped.
  const Parameter* changed_expert() const;
  // Every rank must have every rank's new parameters, in the same form, or all of them throw.
  void agree_on_new_parameters(Channel& channel);

  void prefetch(size_t index) const { prefetch_ahead(indexed_, index); }
  std::deque<Parameter>& all() { return all_; }
  Parameter& operator[](int index) { return *indexed_[index]; }
  int size() const { return static_cast<int>(indexed_.size()); }
  bool is_all_on_cpu() const;
  const std::vector<c10::Device>& devices() const { return devices_; }

  c10::ScalarType wire_dtype(const Signature& signature) const {
    return reduce_dtype_.value_or(signature.real_dtype());
  }
  const Experts& experts() const { return experts_; }
  std::vector<GradientSpec> specs();
  // The same text on ranks that differ only in which cards they use.
  std::string describe(const at::Tensor& parameter);

 private:
  void give_index(Parameter& parameter);
  int place_of(c10::Device device);

  const std::optional<c10::ScalarType> reduce_dtype_;
  const Experts experts_;
  std::deque<Parameter> all_;
  std::deque<Parameter> absent_experts_;
  std::vector<Parameter*> indexed_;
  std::unordered_map<std::string, Parameter*> by_name_;
  std::vector<int> removed_ids_;
  std::vector<c10::Device> devices_;  // In the order in which they appeared.
};

}  // namespace flexreduce
