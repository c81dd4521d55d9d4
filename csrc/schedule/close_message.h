#pragma once

#include <vector>

#include "schedule/bits.h"

namespace flexreduce {

using Time = uint64_t;  // See [Note: The clock of collectives].

// Over all ranks, these add up to zero if the ranks of each smaller group have issued as many
// collectives on it, and if they gave each of those, and each send, the same time.
struct Checksums {
  uint32_t of_counts = 0;
  uint32_t of_times = 0;
};

// The close message: what one rank did in a round or, once merged, what any rank did.
struct CloseMessage {
  enum Flag : uint16_t {
    kBackward = 1,            // The round's kind is RoundKind::kBackward.
    kRepeat = 2,              // It is RoundKind::kRepeat.
    kError = 4,               // The round must raise. The text follows in another exchange.
    kOtherCommunication = 8,  // The model communicated at no time that the ranks share.
    kNewParameters = 16,      // A parameter is new, or has changed since the ranks agreed on it.
    kRemovedParameters = 32,  // The set of slots that this rank has no use for has changed.
    kReorder = 64,            // The layout does not fit the arrival order.
    kKeepBuffers = 128,       // The next forward is not to broadcast the module's buffers.
    kHasOtherWrappers = 256,  // Another wrapper uses the same process group.
    kAuxiliary = 512,         // The round's kind is RoundKind::kAuxiliary.
    kRanBackward = 1024,      // The round is a backward's, of any kind.
    kFollowsForward = 2048,   // It is also the first since a synchronising forward.
    // The round does not show what the next will bring, if that opens in an inner backward.
    kInnerRoundIsUnpredictable = 4096,
    kTicks = 8192,           // The model's communication advanced the time.
    kSends = 16384,          // Some of it was a send or a receive between the wrapper's ranks.
    kDeterministic = 32768,  // torch's deterministic algorithms are on.
  };

  bool has(Flag flag) const { return flags & flag; }
  void set_if(Flag flag, bool condition) { flags |= condition ? flag : 0; }

  Bytes encode(size_t parameters, int rank) const;
  static CloseMessage decode(const Bytes& message, size_t parameters);

  uint16_t flags = 0;
  // The least and the greatest of the ranks' hashes of the order in which gradients arrived.
  uint32_t least_graph_hash = 0;
  uint32_t greatest_graph_hash = 0;
  uint32_t collectives = 0;  // The model's own that hold all ranks: the most on any rank.
  uint32_t fewest_collectives = 0;
  // The fewest that a rank had issued when its backward raised.
  uint32_t collectives_before_failure = UINT32_MAX;
  Checksums checksums;         // Once merged, their sums.
  std::vector<Time> ready_at;  // By bucket. It is empty without `kTicks`.
  Bits accumulated;            // Autograd added to the gradient in this round.
  Bits sent;                   // A gradient went out in its slot.
  Bits leftover;               // A dense gradient, or a late part of one, did not.
  Bits sparse;                 // A sparse gradient is waiting.
  Bits looked_up;              // It is a table, and the rank has the rows that its lookups read.
  Bits only_rows;              // What waits of that table's gradient is zero outside those rows.
  // These two say which group's experts are in `sent` and `leftover`, as `Experts` encodes them.
  Bytes experts_sent;
  Bytes experts_leftover;
  Bytes holders;  // Of `sent` and `leftover`, as `Holders` encodes them. It may be left empty.
};

}  // namespace flexreduce
