// Which gradients the ranks have, in a message that merges by OR. A rank that has a gradient is a
// *holder* of it.
//
// The message has two sets for each bit of a rank's number: what is held by a rank in which that
// bit is 0, and by one in which it is 1. A gradient has one holder if no pair has it in both sets.
#pragma once

#include <map>

#include "schedule/bits.h"

namespace flexreduce {

struct Holders {
  // With `ranks` 1, the message tells only which gradients exist.
  static Bytes encode(const Bits& held, size_t parameters, int rank, int ranks);
  static Holders decode(const Bytes& merged, size_t parameters, Bytes experts);

  Bits held;                  // By any rank.
  std::map<int, int> single;  // From each parameter that has exactly one holder, to that rank.
  Bytes experts = {};         // Those in `held`, as `Experts` encodes them.
};

}  // namespace flexreduce
