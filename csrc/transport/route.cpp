#include "transport/route.h"

namespace flexreduce {
namespace {

constexpr int64_t kMiB = 1 << 20;

}  // namespace

Policy Route::policy(std::vector<int64_t> capacities, bool is_all_cpu) const {
  if (capacities.empty()) {
    if (shared) {
      capacities = {kMiB};  // A bucket is packed while its gradients are still in cache.
    } else if (is_all_cpu && !hook) {
      capacities = {kMiB, 4 * kMiB};
    } else {
      capacities = {kMiB, 25 * kMiB};  // DDP's sizes, which NCCL and hooks are tuned for.
    }
  }
  // A hook sees the buckets, and expects gradients back to back in the sizes that were asked for.
  if (hook) return {{capacities, 0, 1}, /*skips_missing=*/false, /*is_fixed=*/true};
  const int64_t last = shared ? 0 : std::min(kMiB, capacities.back());
  return {{capacities, last, 16}, /*skips_missing=*/shared != nullptr, /*is_fixed=*/false};
}

}  // namespace flexreduce
