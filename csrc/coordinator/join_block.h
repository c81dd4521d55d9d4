// One wrapper inside one `Join` block: which ranks have joined, and what that does to a round.
//
// Averaging a mean again changes nothing, unless ranks that have joined bring zeros to the second
// round and count in its divisor. So a mean that an auxiliary round or another wrapper's round
// averages again is first multiplied by the divisor over the number of active ranks.
#pragma once

#include <map>

#include "gradients/registry.h"
#include "schedule/round_state.h"
#include "schedule/turn.h"

namespace flexreduce {

class Wrapper;

class JoinBlock {
 public:
  JoinBlock(Wrapper& wrapper, bool divides_by_active_ranks, bool has_other_joinables)
      : wrapper_(wrapper),
        divides_by_active_ranks_(divides_by_active_ranks),
        has_other_joinables_(has_other_joinables) {}

  bool has_joined_ranks() const { return joined_ranks_.any(); }
  // Throws if the ranks that have joined could not take part.
  void open_round(RoundKind kind);
  // Returns the round's divisor. `merged` is the result of the turn that chose the round.
  int start_round(const TurnRequest& merged);
  // Notes the means that it gave to parameters which another wrapper has too.
  void note_shared_means();

  // A backward that may prove to be auxiliary is about to add to this parameter's gradient.
  void copy_before_accumulating(int id, const at::Tensor& gradient);
  void end_backward() { copies_.clear(); }

 private:
  std::map<int, at::Tensor> means_of_other_wrappers() const;
  void scale_means_of_other_wrappers(double factor);
  void scale_what_came_before_backward(double factor);

  Wrapper& wrapper_;
  const bool divides_by_active_ranks_;
  // Their join hooks run once for each forward, so a joined rank cannot follow a second backward.
  const bool has_other_joinables_;
  Bits joined_ranks_;                                         // In the latest round.
  std::vector<std::pair<WeakTensor, int64_t>> shared_means_;  // With their versions.
  std::map<int, at::Tensor> means_at_open_;  // Copies of those of other wrappers, by id.
  std::map<int, at::Tensor> copies_;         // By id. None is an undefined tensor.
};

}  // namespace flexreduce
