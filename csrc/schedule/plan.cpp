#include "schedule/plan.h"

namespace flexreduce {
namespace {

// Gives the longest run that shares a transfer one of its own, if it has at least `least` elements.
bool split_off_longest_run(std::vector<Transfer>& transfers, int64_t least) {
  Transfer* owner = nullptr;
  std::vector<Run>::iterator longest;
  for (Transfer& transfer : transfers) {
    if (transfer.runs.size() == 1) continue;
    for (auto run = transfer.runs.begin(); run != transfer.runs.end(); ++run) {
      if (run->count < least || (owner && run->count <= longest->count)) continue;
      owner = &transfer;
      longest = run;
    }
  }
  if (!owner) return false;
  const Transfer own{owner->root, {*longest}};
  owner->runs.erase(longest);
  transfers.push_back(own);
  return true;
}

}  // namespace

Plan::Plan(const Layout& layout, const Holders& holders, CallCosts costs)
    : slots_(holders.held & layout.slotted()), costs_(costs) {
  for (const Bucket& bucket : layout.buckets()) {
    // The prices of a broadcast are those of the wrapper's group, so experts are all-reduced.
    const bool may_broadcast = costs.broadcast && bucket.partition == 0;
    if (may_broadcast && !holders.single.empty()) choose_roots(layout, bucket, holders);
    bridge_small_gaps(layout, bucket);
  }
}

std::optional<int> Plan::root_of(int parameter) const {
  const auto found = roots_.find(parameter);
  return found == roots_.end() ? std::nullopt : std::optional(found->second);
}

// The ranks that alone hold the most of this bucket become roots. One transfer is kept for the sum.
void Plan::choose_roots(const Layout& layout, const Bucket& bucket, const Holders& holders) {
  std::map<int, std::vector<int>> held_by;
  for (int parameter : bucket.parameters) {
    const auto holder = holders.single.find(parameter);
    if (holder != holders.single.end()) held_by[holder->second].push_back(parameter);
  }
  std::vector<std::pair<int64_t, int>> candidates;  // Bytes, and a rank.
  for (const auto& [rank, parameters] : held_by) {
    int64_t bytes = 0;
    for (int parameter : parameters) bytes += layout.slot(parameter).count * bucket.element_bytes;
    if (bytes * costs_.broadcast_saving > *costs_.broadcast) candidates.emplace_back(bytes, rank);
  }
  std::sort(candidates.rbegin(), candidates.rend());
  candidates.resize(std::min(candidates.size(), kMostTransfersPerBucket - 1));
  for (const auto& [bytes, rank] : candidates) {
    for (int parameter : held_by[rank]) roots_[parameter] = rank;
  }
}

void Plan::bridge_small_gaps(const Layout& layout, const Bucket& bucket) {
  const Slot* previous = nullptr;
  std::optional<int> previous_root;
  for (int parameter : bucket.parameters) {
    if (!slots_[parameter]) continue;
    const Slot& next = layout.slot(parameter);
    const std::optional<int> root = root_of(parameter);
    const int64_t gap = previous ? next.offset - previous->offset - previous->count : 0;
    if (previous && root == previous_root && gap * bucket.element_bytes <= costs_.all_reduce) {
      for (int at = previous->index_in_bucket + 1; at < next.index_in_bucket; ++at) {
        slots_.set(bucket.parameters[at]);
        if (root) roots_[bucket.parameters[at]] = *root;
      }
    }
    previous = &next;
    previous_root = root;
  }
}

std::vector<Transfer> Plan::transfers(const Layout& layout, int index) const {
  const Bucket& bucket = layout.buckets()[index];
  std::vector<Transfer> transfers;
  const Transfer* previous = nullptr;  // That of the slot before, if it travels.
  for (int parameter : bucket.parameters) {
    const Slot& slot = layout.slot(parameter);
    if (slot.count == 0) continue;
    if (!slots_[parameter]) {
      previous = nullptr;
      continue;
    }
    if (batching_ == Batching::kEachAlone) {
      transfers.push_back({std::nullopt, {{slot.offset, slot.count}}});
      continue;
    }
    const std::optional<int> root = root_of(parameter);
    const bool continues_run = previous && previous->root == root;
    auto own = std::find_if(transfers.begin(), transfers.end(),
                            [&](const Transfer& transfer) { return transfer.root == root; });
    if (own == transfers.end()) own = transfers.insert(own, {root, {}});
    if (!continues_run) own->runs.push_back({slot.offset, 0});
    own->runs.back().count = slot.offset + slot.count - own->runs.back().offset;
    previous = &*own;
  }
  const int64_t least = costs_.copying / bucket.element_bytes;
  while (transfers.size() < kMostTransfersPerBucket && split_off_longest_run(transfers, least)) {
  }
  return transfers;
}

}  // namespace flexreduce
