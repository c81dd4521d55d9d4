// *Experts* are parameters that only some of the wrapper's ranks hold.
//
// A *partition* splits those ranks into the groups that hold the same experts. All ranks number
// their experts alike and give them the same buckets, so one index stands for another expert in
// each group. Where a rank has fewer experts than another, its spare indices have no elements.
//
// A merged set of indices therefore says only that some group had a gradient. That decides what
// all ranks must do alike, such as the layout. For what is sent, a message has a bit for each
// expert of each group.
#pragma once

#include <map>

#include "schedule/bits.h"

namespace flexreduce {

struct Expert {
  int partition;          // They count from 1, since 0 stands for the wrapper's whole group.
  int group;              // This rank's, among those of the partition.
  int64_t most_elements;  // That any group has at this index.
};

class Experts {
 public:
  Experts() = default;
  Experts(std::map<int, Expert> by_index, int most_groups)
      : by_index_(std::move(by_index)), most_groups_(most_groups) {}

  bool any() const { return !by_index_.empty(); }
  const Expert* find(int index) const {
    const auto found = by_index_.find(index);
    return found == by_index_.end() ? nullptr : &found->second;
  }

  // The experts among these indices, in a form that merges by OR.
  Bytes encode(const Bits& indices) const {
    Bits encoded;
    for_each([&](int index, size_t bit) {
      if (indices[index]) encoded.set(bit);
    });
    return encoded.padded(8 * encoded_size());
  }
  size_t encoded_size() const { return (by_index_.size() * most_groups_ + 7) / 8; }

  // Takes from a merged set the experts that only other groups had put into it.
  Bits in_own_groups(Bits anywhere, std::string_view merged) const {
    const Bits encoded(merged);
    for_each([&](int index, size_t bit) {
      if (!encoded[bit]) anywhere.reset(index);
    });
    return anywhere;
  }

 private:
  template <class Visit>
  void for_each(Visit visit) const {
    size_t at = 0;
    for (const auto& [index, expert] : by_index_) visit(index, at++ * most_groups_ + expert.group);
  }

  std::map<int, Expert> by_index_;
  size_t most_groups_ = 0;  // In any partition.
};

}  // namespace flexreduce
