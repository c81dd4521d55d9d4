#include "transport/route.h"

namespace flexreduce {
namespace {

constexpr int64_t kMiB = 1 << 20;

}  // namespace

Policy Route::policy(std::vector<int64_t> capacities, bool is_all_cpu) const {
  Policy policy;
  BucketSizes& sizes = policy.sizes;
  if (!capacities.empty()) {
    sizes.capacities = std::move(capacities);
  } else if (shared) {
    // A bucket is packed while its gradients, and the tensors that hold them, are still in cache.
    sizes.capacities = {kMiB};
    sizes.most_slots = 32;
  } else if (is_all_cpu && !hook && !is_one_host) {
    // Small buckets keep a slow link busy, but a ring sends each in as many pieces as it has ranks.
    sizes.capacities = {kMiB, std::clamp(group.size() * kMiB / 2, kMiB, 25 * kMiB)};
  } else {
    sizes.capacities = {kMiB, 25 * kMiB};  // DDP's sizes, which suit NCCL, hooks and loopback.
  }
  policy.skips_missing = shared != nullptr;
  policy.is_fixed = hook != nullptr;
  policy.sends_one_way = is_all_cpu && !shared && !hook && group.is_gloo_pair();
  // A hook sees the buckets, and expects gradients back to back in the sizes that were asked for.
  if (!hook) sizes.alignment = 16;
  if (!hook && !shared) sizes.last = std::min(kMiB, sizes.capacities.back());
  return policy;
}

}  // namespace flexreduce
