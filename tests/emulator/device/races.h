// Finds launches on different streams that touch the same bytes with nothing to order them.
#pragma once

#include <string>
#include <vector>

#include "device/addresses.h"

namespace emulator {

// A vector clock: for each stream, how many of its launches are known to have come before.
class Clock {
 public:
  uint64_t at(size_t stream) const { return stream < launches_.size() ? launches_[stream] : 0; }
  void tick(size_t stream);
  void merge(const Clock& other);
  bool covers(const Clock& other) const;

 private:
  std::vector<uint64_t> launches_;
};

// Reports each earlier access that conflicts with this one and that `clock` does not cover.
// Callers take turns.
void check_races(size_t stream, const Clock& clock, const std::string& name, const Access& access);

}  // namespace emulator
