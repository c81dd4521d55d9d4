// What travels in a round, and in which collectives. It follows from facts that all ranks share.
//
// A slot is summed by an all-reduce, unless one rank alone has its gradient. That rank is then the
// *root* of a broadcast, which moves about half as many bytes.
#pragma once

#include <optional>

#include "schedule/holders.h"
#include "schedule/layout.h"

namespace flexreduce {

// What a collective costs beyond its bytes, as the number of bytes that take as long to all-reduce.
struct CallCosts {
  int64_t all_reduce = 0;
  std::optional<int64_t> broadcast;  // Empty if a broadcast never pays.
  int64_t copying = 0;  // A run of up to so many bytes is cheaper to copy than to send by itself.
  double broadcast_saving = 0.5;  // The share of an all-reduce's time that a broadcast saves.
};

// The order in which a backend adds an element's terms depends on its place in the collective. If
// each gradient has a collective of its own, that owes nothing to the layout or to earlier rounds.
enum class Batching { kTogether, kEachAlone };

// A stretch of a bucket.
struct Run {
  int64_t offset;
  int64_t count;
};

// One collective. Several runs are copied together for it.
struct Transfer {
  std::optional<int> root;  // Empty for an all-reduce.
  std::vector<Run> runs;
};

class Plan {
 public:
  static constexpr size_t kMostTransfersPerBucket = 4;

  // All of these slots are summed.
  explicit Plan(Bits slots, Batching batching = Batching::kTogether)
      : slots_(std::move(slots)), batching_(batching) {}
  // At least the slots that are held travel.
  Plan(const Layout& layout, const Holders& holders, CallCosts costs);

  bool operator[](int parameter) const { return slots_[parameter]; }
  const Bits& slots() const { return slots_; }
  Batching batching() const { return batching_; }
  const std::map<int, int>& roots() const { return roots_; }
  // Whether this rank's gradient counts in the slot. If not, it is left for the repair.
  bool takes_from(int rank, int parameter) const {
    return root_of(parameter).value_or(rank) == rank;
  }
  std::vector<Transfer> transfers(const Layout& layout, int bucket) const;

 private:
  std::optional<int> root_of(int parameter) const;
  void choose_roots(const Layout& layout, const Bucket& bucket, const Holders& holders);
  void bridge_small_gaps(const Layout& layout, const Bucket& bucket);

  Bits slots_;
  Batching batching_ = Batching::kTogether;
  std::map<int, int> roots_;  // By parameter.
  CallCosts costs_;
};

}  // namespace flexreduce
