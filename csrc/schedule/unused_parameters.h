// The parameters for which no rank has had a gradient since the last synchronising forward.
//
// Native DDP would still be waiting for those. So a backward outside the wrapper that reaches only
// them, such as that of a linear probe's loss, synchronises. It is called *auxiliary*. Every rank
// must decide that alike, so a round sets this from the merged close message.
#pragma once

#include <optional>

#include "schedule/close_message.h"
#include "schedule/round_state.h"

namespace flexreduce {

class UnusedParameters {
 public:
  void note_synchronising_forward() {
    used_ = Bits();
    has_new_forward_ = true;
    is_in_no_sync_step_ = false;
  }
  void note_no_sync_forward() { is_in_no_sync_step_ = true; }
  // A step under `no_sync` ends the wait. Its forward alone does not, since one rank may run it.
  void note_local_backward() {
    if (is_in_no_sync_step_) used_.reset();
  }

  // `index` is negative for a parameter that the ranks have not yet agreed on.
  bool contains(int index) const { return used_ && (index < 0 || !(*used_)[index]); }

  void add_flags(CloseMessage& mine, RoundKind kind) const {
    const bool ran_backward = kind != RoundKind::kSyncGradients && kind != RoundKind::kJoined;
    mine.set_if(CloseMessage::kRanBackward, ran_backward);
    mine.set_if(CloseMessage::kFollowsForward, ran_backward && has_new_forward_);
  }

  void learn(const CloseMessage& merged) {
    has_new_forward_ = is_in_no_sync_step_ = false;
    if (merged.has(CloseMessage::kFollowsForward)) {
      used_ = merged.accumulated;
    } else if (!merged.has(CloseMessage::kRanBackward)) {
      used_.reset();  // All ranks called `sync_gradients()`, which ends the step.
    } else if (used_) {
      used_ = *used_ | merged.accumulated;
    }
  }

 private:
  std::optional<Bits> used_;      // Empty while nothing is awaited.
  bool has_new_forward_ = false;  // A synchronising one, since the last round.
  bool is_in_no_sync_step_ = false;
};

}  // namespace flexreduce
