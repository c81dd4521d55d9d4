#include "transport/prices.h"

namespace flexreduce {
namespace {

// Gloo's broadcast is a tree whose root sends log2(N) whole copies, where its ring sends two.
constexpr int kMostRanksForGlooBroadcast = 8;

// For a link of which little is known. Buckets are sized so that a call is a small part of one.
Policy general_policy(const Setting& setting, int ranks) {
  constexpr int kCallCostsPerBucket = 64;
  int64_t capacity = 25 * kMiB;  // DDP's size.
  if (setting.is_all_on_cpu && setting.interconnect != Interconnect::kSeveralHosts) {
    // Gradients wait in the heap until their bucket is packed. If much more than this is freed at
    // once, glibc returns the pages, and every step faults them in again.
    capacity = 8 * kMiB;
  } else if (setting.is_all_on_cpu) {
    // Small buckets keep a slow link busy, but a ring sends each in as many pieces as it has ranks.
    capacity = std::clamp(ranks * kMiB / 2, kMiB, capacity);
  }
  Policy policy;
  policy.sizes.capacities = setting.capacities_or({kMiB, capacity});
  capacity = policy.sizes.capacities.back();
  policy.sizes.last = std::min(kMiB, capacity);
  // On a CPU the gradient is then still in cache, and the next one can reuse its memory.
  if (setting.is_all_on_cpu) policy.least_bytes_to_pack_on_arrival = 128 << 10;
  policy.costs.all_reduce = capacity / kCallCostsPerBucket;
  policy.costs.copying = 8 * policy.costs.all_reduce;
  // NCCL's broadcast passes through every rank in turn, so its latency grows with their number.
  if (!setting.uses_gloo || ranks <= kMostRanksForGlooBroadcast) {
    policy.costs.broadcast = policy.costs.all_reduce * std::max(1, ranks / 8);
  }
  // Between accelerators, rows cost about as much in kernel launches as a bucket does to send.
  policy.row_costs = {setting.is_all_on_cpu ? capacity / 8 : capacity};
  return policy;
}

// NCCL takes about 30 µs for a call, and as long to all-reduce 8 MiB. The link is several times
// faster than backward makes gradients, so it need not start early, and only the last buckets can
// be left over after backward.
Policy nvlink_policy(int ranks) {
  constexpr int64_t kCall = 8 * kMiB;
  Policy policy;
  policy.sizes.capacities = {16 * kCall};
  policy.sizes.last = kCall;
  policy.sizes.most_share_of_remainder = 0.5;
  policy.costs.broadcast = policy.costs.all_reduce = kCall;
  policy.costs.copying = kCall;  // A copy delays backward, and a call does not.
  // The switch sums an all-reduce, which makes each of its bytes 1.3 times as fast as a
  // broadcast's.
  policy.costs.broadcast_saving = 1 - 1.3 * ranks / (2 * (ranks - 1));
  policy.row_costs = {4 * kCall, /*most_rows_beside_dense_part=*/0.5};
  return policy;
}

// NCCL takes about 40 µs for a call, and as long for half a MiB. The link is slower than backward,
// so it is to start early and never idle. Gradients then pile up behind it, and each bucket can be
// larger than the last.
Policy pcie_policy(int ranks) {
  constexpr int64_t kCall = kMiB / 2;
  Policy policy;
  policy.sizes.capacities = {4 * kMiB, 8 * kMiB, 16 * kMiB, 32 * kMiB, 64 * kMiB, 128 * kMiB};
  policy.sizes.last = 64 * kCall;
  policy.sizes.most_share_of_remainder = 0.75;
  policy.costs.broadcast = policy.costs.all_reduce = kCall;
  policy.costs.copying = 16 * kCall;
  policy.costs.broadcast_saving = 1 - 1.0 * ranks / (2 * (ranks - 1));
  // Rows on top of a whole table are only more bytes for a link that is busy throughout.
  policy.row_costs = {16 * kCall, /*most_rows_beside_dense_part=*/0};
  return policy;
}

}  // namespace

Policy policy_for_group(const Setting& setting, const Group& group) {
  const int ranks = group.size();
  // A user who chooses the buckets' size says by that what a call costs.
  const bool prices_by_link = ranks > 1 && !setting.is_all_on_cpu && !setting.uses_gloo &&
                              setting.requested_capacities.empty();
  Policy policy = general_policy(setting, ranks);
  if (prices_by_link && setting.interconnect == Interconnect::kNvlink)
    policy = nvlink_policy(ranks);
  if (prices_by_link && setting.interconnect == Interconnect::kPcie) policy = pcie_policy(ranks);
  policy.sizes.alignment = 16;
  policy.can_close_before_launching = setting.is_all_on_cpu && group.uses_gloo_for(c10::kCPU);
  const bool only_sums = ranks == 1 || group.is_written_in_python();
  if (only_sums || policy.costs.broadcast_saving <= 0) policy.costs.broadcast.reset();
  if (only_sums) policy.row_costs.reset();
  return policy;
}

}  // namespace flexreduce
