// Keeps a round's result unchanged when a later round sums it again, with no `zero_grad()` between.
//
// A round sums what all holders have, and divides. Equal means come through that unchanged only if
// the divisor is the number of holders, which it is not for an expert or in a weighted step. So
// such a mean is multiplied by the divisor over that number, just before anything is added to it or
// it is sent again. A mean that has been edited in place is still one. So is a tensor that the
// user has put in its place during a weighted step. At other times that is this rank's own
// gradient.
#pragma once

#include "gradients/registry.h"
#include "host/group.h"

namespace flexreduce {

class ScaledMeans {
 public:
  ScaledMeans(Registry& registry, const Group& group) : registry_(registry), group_(group) {
    for (Parameter& parameter : registry.all()) {
      if (registry.experts().find(parameter.index))
        parameter.division = Division::of(parameter.tensor);
    }
  }

  // The divisor of a weighted step, from now on. What `.grad` holds is to stay a mean over ranks.
  void begin_weighted_step(double total_weight) {
    total_weight_ = total_weight;
    for (Parameter& parameter : registry_.all()) {
      parameter.division = Division::of(parameter.tensor);
      if (!parameter.division->is_in_weighted_step && !holds_divided_grad(parameter)) {
        parameter.division->divided_grad.reset();
        scale(parameter, total_weight / group_.size());
      }
      parameter.division->is_in_weighted_step = true;
    }
  }
  void end_weighted_step() {
    total_weight_.reset();
    for (Parameter& parameter : registry_.all()) {
      if (parameter.division) parameter.division->is_in_weighted_step = false;
      if (!registry_.experts().find(parameter.index)) parameter.division.reset();
    }
  }
  std::optional<double> total_weight() const { return total_weight_; }

  bool is_needed() const { return total_weight_ || registry_.experts().any(); }
  void note_round() {
    for (int index = 0; is_needed() && index < registry_.size(); ++index) {
      Parameter& parameter = registry_[index];
      if (parameter.whole_grad().defined() && (total_weight_ || registry_.experts().find(index))) {
        if (!parameter.division) parameter.division = Division::of(parameter.tensor);
        parameter.division->divided_grad.emplace(parameter.whole_grad().getIntrusivePtr());
      }
    }
  }
  static bool holds_divided_grad(Parameter& parameter) {
    const Division* const division = parameter.division.get();
    return division && division->divided_grad &&
           (division->is_in_weighted_step || division->divided_grad->_unsafe_get_target() ==
                                                 parameter.whole_grad().unsafeGetTensorImpl());
  }
  // It runs on the current stream.
  void undo_division(Parameter& parameter) {
    if (holds_divided_grad(parameter)) {
      const Expert* const expert = registry_.experts().find(parameter.index);
      const int holders = group_.size_in(expert ? expert->partition : 0);
      scale(parameter, total_weight_.value_or(group_.size()) / holders);
    }
    if (parameter.division) parameter.division->divided_grad.reset();
  }

 private:
  static void scale(Parameter& parameter, double factor) {
    at::Tensor& gradient = parameter.whole_grad();
    if (!gradient.defined() || factor == 1) return;
    // Autograd may share a gradient that it has made, and one with a graph has to keep that.
    const at::AutoGradMode with_graph(gradient.requires_grad());
    gradient = parameter.is_fresh || gradient.requires_grad() ? gradient.mul(factor)
                                                              : gradient.mul_(factor);
  }

  Registry& registry_;
  const Group& group_;
  std::optional<double> total_weight_;
};

}  // namespace flexreduce
