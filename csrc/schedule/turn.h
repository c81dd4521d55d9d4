// Decides what the ranks of a process group do next, when that is not plain from the program.
//
// In a *turn*, every rank says what it wants to do, the requests are ORed, and all ranks draw the
// same decision from the result. A rank that did not ask for the chosen step serves it all the
// same, and then asks again. Wrappers are named by their *number*, which counts from 1 in the order
// in which the ranks connected them.
#pragma once

#include "schedule/bits.h"

namespace flexreduce {

struct TurnRequest {
  Bytes encode() const;
  static TurnRequest decode(const Bytes& message);

  Bits copies;            // Connect a copy that has no number yet. A bit is its `constructor_call`.
  Bits buffers;           // Broadcast this wrapper's buffers.
  Bits buffers_stay_due;  // The forward that they are for trains nothing, so no round will follow.
  Bits no_rounds;         // Tell joined ranks that this wrapper's forward will have no round.
  Bits rounds;            // Run this wrapper's round.
  Bits auxiliary_rounds;  // That round is an auxiliary backward's.
  Bits not_ready;         // This rank cannot run a round of this wrapper now.
  Bits joined_ranks;      // This rank has run out of inputs, and only serves the others.
  bool may_open_more_rounds = false;  // Its backward is still running.
  // False only if it asks for a broadcast, and has seen that those buffers have kept their shapes.
  bool may_have_changed_buffers = true;
};

struct TurnDecision {
  enum Step {
    kConnectCopy,
    kBroadcastBuffers,
    kNoRound,
    kRound,
    kAskAgain,   // No round suits every rank yet. A running backward asks again at its end.
    kConflict,   // No round suits every rank, and none will.
    kAllJoined,  // No rank wants anything.
  };

  Step step;
  int wrapper = 0;  // Its number, or for kConnectCopy its `constructor_call`.
};

TurnDecision decide(const TurnRequest& merged);

}  // namespace flexreduce
