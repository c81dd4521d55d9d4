#include "device/races.h"

#include <algorithm>
#include <map>
#include <set>

#include "device/reports.h"

namespace emulator {
namespace {

struct Touch {
  size_t stream = 0;
  uint64_t launch = 0;
  const std::string* name = nullptr;
};

// Bytes with one history: their last write, and each stream's last read since. A range ends where
// the next one begins.
struct Range {
  Touch write;
  std::map<size_t, Touch> reads;
};

auto& ranges = *new std::map<uintptr_t, Range>{{0, {}}};
auto& names = *new std::set<std::string>;

auto split_at(uintptr_t address) {
  return ranges.emplace(address, std::prev(ranges.upper_bound(address))->second).first;
}

}  // namespace

void Clock::tick(size_t stream) {
  launches_.resize(std::max(launches_.size(), stream + 1));
  ++launches_[stream];
}

void Clock::merge(const Clock& other) {
  launches_.resize(std::max(launches_.size(), other.launches_.size()));
  for (size_t i = 0; i < launches_.size(); ++i) launches_[i] = std::max(launches_[i], other.at(i));
}

bool Clock::covers(const Clock& other) const {
  for (size_t i = 0; i < other.launches_.size(); ++i) {
    if (at(i) < other.at(i)) return false;
  }
  return true;
}

void check_races(size_t stream, const Clock& clock, const std::string& name, const Access& access) {
  const auto check = [&](const Touch& before, const char* verb) {
    if (before.launch <= clock.at(before.stream)) return;
    fault("race: " + name + (access.writes ? " writes" : " reads") + " what " + *before.name +
          verb + " on another stream, and nothing orders them");
  };
  const Touch now{stream, clock.at(stream), &*names.insert(name).first};
  const auto address = reinterpret_cast<uintptr_t>(access.begin);
  const auto first = split_at(address), end = split_at(address + access.bytes);
  for (auto range = first; range != end; ++range) {
    check(range->second.write, " writes");
    if (access.writes) {
      for (const auto& [_, read] : range->second.reads) check(read, " reads");
    } else {
      range->second.reads[stream] = now;
    }
  }
  if (access.writes) {
    ranges.erase(std::next(first), end);
    first->second = {now, {}};
  }
}

}  // namespace emulator
