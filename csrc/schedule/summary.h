#pragma once

#include "schedule/bits.h"

namespace flexreduce {

// The close message: what one rank did in a round or, once ORed, what any rank did.
struct Summary {
  enum Flag : uint8_t {
    kFresh = 1,           // The first backward of a forward.
    kRepeat = 2,          // A further backward of the same forward.
    kError = 4,           // The round must raise. The text follows in another exchange.
    kForeign = 8,         // Someone else issued a collective during the round.
    kNewParameters = 16,  // A parameter is new, or has changed since the ranks agreed on it.
    kReorder = 32,        // The layout does not fit the arrival order.
    kKeepBuffers = 64,    // The next forward is not to broadcast the module's buffers.
    kShadow = 128,        // A rank has joined, and only shadows the others.
  };

  bool has(Flag flag) const { return flags & flag; }
  void set_if(Flag flag, bool condition) { flags |= condition ? flag : 0; }

  // A hash and its complement have no bit in common after an OR only if all ranks' hashes agree.
  void set_graph(uint32_t hash) { graph = uint64_t{hash} << 32 | static_cast<uint32_t>(~hash); }
  bool graphs_differ() const { return (graph >> 32 & graph) != 0; }

  Bytes encode(size_t parameters) const;
  static Summary decode(const Bytes& message, size_t parameters);

  uint8_t flags = 0;
  uint64_t graph = 0;
  Bits sent;      // A gradient went out in its slot.
  Bits leftover;  // A dense gradient, or a late part of one, did not.
  Bits sparse;    // A sparse gradient is waiting.
};

}  // namespace flexreduce
