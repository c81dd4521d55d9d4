#pragma once

namespace flexreduce {

// Why a round keeps buckets that are ready until the end of backward.
enum class HoldReason {
  kNone,
  // All ranks have these alike.
  kFirstRound,
  kOtherCommunication,
  kCommHook,
  kNoHostChannel,
  kPythonGroup,
  kOtherWrapper,
  kShardedModel,
  kDeterministic,
  // One rank may have these alone.
  kNewFunction,
  kHookWhileDeterministic,
  kInnerBackward,
  kAuxiliaryBackward,
  kNoBackward,
};

// Whether a round may start with this reason before the close, and then launch a bucket that is
// due.
constexpr bool allows_launching(HoldReason reason) {
  return reason == HoldReason::kNone || reason == HoldReason::kNewFunction ||
         reason == HoldReason::kHookWhileDeterministic || reason == HoldReason::kInnerBackward;
}

// As `Stats.overlap_off` shows it: the reason, and in brackets what the user can do about it.
constexpr const char* describe(HoldReason reason) {
  switch (reason) {
    case HoldReason::kNone:
      break;
    case HoldReason::kFirstRound:
      return "the first round learns whether the model has collectives of its own (do nothing: "
             "this ends with that round)";
    case HoldReason::kOtherCommunication:
      return "backward has other collectives or sends, whose order among the buckets the ranks "
             "cannot agree on (pass static_graph=True to overlap them, if all ranks run the same "
             "graph)";
    case HoldReason::kCommHook:
      return "other collectives run during backward, and there is a comm hook (replace the hook by "
             "reduce_dtype, or pass static_graph=True if all ranks run the same graph)";
    case HoldReason::kNoHostChannel:
      return "there is a comm hook, and the host channel could not connect (set "
             "GLOO_SOCKET_IFNAME to an interface on which the hosts reach each other)";
    case HoldReason::kPythonGroup:
      return "the collectives of a process group that is written in Python cannot be seen (pass "
             "static_graph=True to overlap anyway, if all ranks run the same graph)";
    case HoldReason::kOtherWrapper:
      return "another wrapper in the same backward went first (wrap both modules in one FlexDDP)";
    case HoldReason::kShardedModel:
      return "a sharded model in the same backward went first (shard both models)";
    case HoldReason::kDeterministic:
    case HoldReason::kHookWhileDeterministic:
      return "deterministic algorithms are on, and backward has collectives or hooks of its own, "
             "which could split a gradient in two (turn those algorithms off)";
    case HoldReason::kNewFunction:
      return "a custom autograd Function ran for the first time (do nothing: this ends with that "
             "round)";
    case HoldReason::kInnerBackward:
      return "the wrapper was first reached in an inner backward (checkpoint inside the wrapper "
             "and not around it, or pass use_reentrant=False)";
    case HoldReason::kAuxiliaryBackward:
      return "the backward ran outside the wrapper, so only its end showed that it synchronises "
             "(add its loss to the main one, and run one backward)";
    case HoldReason::kNoBackward:
      return "the round was run by sync_gradients(), or for a rank that had joined (run the "
             "forward through the wrapper, and the last backward outside no_sync())";
  }
  return nullptr;
}

}  // namespace flexreduce
