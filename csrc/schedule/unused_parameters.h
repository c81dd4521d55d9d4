// The parameters for which no rank has had a gradient since the last synchronising forward.
//
// Native DDP would still be waiting for those. So a backward outside the wrapper that reaches only
// them, such as that of a linear probe's loss, synchronises. It is called *auxiliary*. Every rank
// must decide that alike, so after a round this depends on the merged close message alone.
#pragma once

#include <optional>

#include "schedule/round_state.h"
#include "schedule/summary.h"

namespace flexreduce {

class UnusedParameters {
 public:
  void note_synchronising_forward() {
    used_ = Bits();
    follows_forward_ = true;
  }
  // No backward is auxiliary until the next synchronising forward.
  void stop_waiting() {
    used_.reset();
    follows_forward_ = false;
  }

  // `index` is negative for a parameter that the ranks have not yet agreed on.
  bool contains(int index) const { return used_ && (index < 0 || !(*used_)[index]); }
  Bits used() const { return used_.value_or(Bits()); }

  void add_flags(Summary& mine, RoundKind kind) const {
    const bool ran_backward = kind != RoundKind::kByHand && kind != RoundKind::kJoined;
    mine.set_if(Summary::kRanBackward, ran_backward);
    mine.set_if(Summary::kFollowsForward, ran_backward && follows_forward_);
  }

  void learn(const Summary& merged) {
    follows_forward_ = false;
    if (merged.has(Summary::kFollowsForward)) {
      used_ = merged.accumulated;
    } else if (!merged.has(Summary::kRanBackward)) {
      used_.reset();  // All ranks ran the round by hand, which ends the step.
    } else if (used_) {
      used_ = *used_ | merged.accumulated;
    }
  }

 private:
  std::optional<Bits> used_;  // Empty while nothing is awaited.
  bool follows_forward_ = false;
};

}  // namespace flexreduce
