// Where each parameter's gradient lives. A *bucket* is one flat buffer, and a *slot* is a
// parameter's place in it. Sizes and offsets count real elements.
#pragma once

#include <cstdint>
#include <vector>

#include "schedule/bits.h"

namespace flexreduce {

// All that a layout needs to know of a parameter. Only equal kinds share a bucket.
struct GradientSpec {
  int kind;
  int64_t count;
  int element_bytes;
  int64_t rows = 0;  // If it is a contiguous matrix, as an embedding table is.
  size_t layer = 0;  // Equal for the weight and bias of one module. Zero says nothing.
  // Only an expert has these two. See experts.h.
  int partition = 0;
  int64_t most_in_any_group = 0;  // Of `count`.

  int64_t bytes() const { return count * element_bytes; }
  // It is the same on every rank, so it decides which parameters share a bucket.
  int64_t most_bytes() const { return std::max(count, most_in_any_group) * element_bytes; }
};

struct BucketSizes {
  std::vector<int64_t> capacities;  // In bytes, by position. The final one repeats.
  // The last bucket's limit in bytes. No computation overlaps its all-reduce, so it is kept small.
  int64_t last = 0;
  // Of the bytes that are still to be computed when a bucket begins, it takes at most this share,
  // and the computation of the others hides its all-reduce. So buckets shrink towards the last.
  double most_share_of_remainder = 1;
  size_t most_slots = SIZE_MAX;
  int alignment = 1;  // Of slots, in bytes.
};

struct Slot {
  int bucket = -1;
  int index_in_bucket = 0;
  int64_t offset = 0;
  int64_t count = 0;
};

struct Bucket {
  std::vector<int> parameters;
  int64_t count = 0;
  int element_bytes = 0;
  int partition = 0;
};

class Layout {
 public:
  // Adds buckets for the parameters in `order`, which is the order of their expected arrival.
  void append(const std::vector<int>& order, const std::vector<GradientSpec>& specs,
              const BucketSizes& sizes);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  const Bits& slotted() const { return slotted_; }
  const Slot& slot(int parameter) const { return slots_[parameter]; }
  int bucket_of(int parameter) const { return slotted_[parameter] ? slots_[parameter].bucket : -1; }
  bool groups_like(const Layout& other) const;
  // How long the average byte of these arrivals waits for its launch, as a share of the backward.
  double delay(const std::vector<int>& arrivals) const;

 private:
  void add_bucket(const std::vector<int>& parameters, const std::vector<GradientSpec>& specs,
                  int alignment);

  std::vector<Bucket> buckets_;
  std::vector<Slot> slots_;
  Bits slotted_;
};

}  // namespace flexreduce
