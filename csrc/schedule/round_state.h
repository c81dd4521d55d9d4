// The life of a round on one rank: its states, the events that reach it, and the table of both.
#pragma once

#include <optional>

namespace flexreduce {

// Why this rank is in the round. It is given when the round opens.
enum class RoundKind {
  kBackward,        // The first backward since the last forward.
  kRepeat,          // A further backward of a forward that has had one.
  kEitherBackward,  // Its forward is an older one, or is recomputed in it, so peers may see either.
  kAuxiliary,       // A backward outside the wrapper, for parameters that the step has not used.
  kSyncGradients,   // `sync_gradients()`.
  kJoined,          // This rank has run out of inputs: it sends zeros and receives nothing.
};

enum class RoundState {
  kWaiting,    // Another wrapper's round may come first, so no gradient is touched.
  kHolding,    // Ready buckets are packed, and all launch at the close.
  kPaused,     // As kHolding, but peers may be launching, so a collective forces the due buckets.
  kLaunching,  // A bucket launches when it is ready and due, or when a collective forces it.
  kEnded,
};

enum class RoundEvent {
  // The round starts, with or without a reason to hold its buckets.
  kStartHolding,
  kStartPaused,
  kStartLaunching,
  kGradient,            // Autograd adds to a gradient, or an expected one is ready.
  kCollective,          // The model is about to communicate at a time that its peers share.
  kCatchUp,             // An unexpected collective under a comm hook: ranks launch what any has.
  kOtherCommunication,  // The model is about to send, or to communicate at no shared time.
  kClose,               // Backward has ended or failed, or there was none.
  kCancel,              // An earlier round of the same backward has raised on every rank.
};

// The state after an event, or nothing if the event cannot happen in that state.
constexpr std::optional<RoundState> next_state(RoundState state, RoundEvent event) {
  constexpr std::optional<RoundState> no, wait = RoundState::kWaiting, hold = RoundState::kHolding,
                                          pause = RoundState::kPaused,
                                          launch = RoundState::kLaunching, end = RoundState::kEnded;
  // clang-format off
  constexpr std::optional<RoundState> kTable[9][5] = {
      //                        kWaiting kHolding kPaused kLaunching kEnded
      /* kStartHolding */       {hold,   no,      no,     no,        no},
      /* kStartPaused */        {pause,  no,      no,     no,        no},
      /* kStartLaunching */     {launch, no,      no,     no,        no},
      /* kGradient */           {wait,   hold,    pause,  launch,    no},
      /* kCollective */         {wait,   hold,    pause,  launch,    no},
      /* kCatchUp */            {wait,   hold,    hold,   hold,      no},
      /* kOtherCommunication */ {wait,   hold,    pause,  pause,     no},
      /* kClose */              {no,     end,     end,    end,       no},
      /* kCancel */             {end,    no,      no,     no,        no},
  };
  // clang-format on
  return kTable[static_cast<int>(event)][static_cast<int>(state)];
}

}  // namespace flexreduce
