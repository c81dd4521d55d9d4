// Keeps the buckets of one host's CPU ranks in shared memory, where `SharedSum` adds them up.
#include <ATen/ops/from_blob.h>

#include "kernels/pack.h"
#include "transport/shared_sum.h"
#include "transport/transport.h"

namespace flexreduce {
namespace {

class SharedMemoryTransport final : public Transport {
 public:
  SharedMemoryTransport(int descriptor, Group& group, WaitMonitor& monitor)
      : sum_(descriptor, group.rank(), group.size(), monitor), group_(group) {
    abilities_.allows_freeing_buckets = false;  // Every rank would fault the pages in on each step.
    abilities_.needs_cpu_tensors = true;
  }

  const char* name() const override { return "shared_memory"; }

  Policy policy(const Setting& setting) const override {
    Policy policy;
    // A bucket is packed while its gradients, and the tensors that hold them, are still in cache.
    policy.sizes.capacities = setting.capacities_or({kMiB});
    if (setting.requested_capacities.empty()) policy.sizes.most_slots = 32;
    policy.sizes.alignment = 16;
    policy.skips_missing = true;
    policy.uses_process_group = false;
    return policy;
  }

  at::Tensor allocate(const Bucket& bucket, const c10::TensorOptions& options) override {
    const int64_t header = SharedSum::header_bytes(bucket.parameters.size());
    const std::shared_ptr<char> block = sum_.allocate(header + bucket.count * bucket.element_bytes);
    if (!block) return Transport::allocate(bucket, options);
    return at::from_blob(block.get() + header, {bucket.count}, [block](void*) {}, options);
  }

  void start(OutgoingBucket bucket) override {
    const at::Tensor& flat = bucket.flat;
    double weight = bucket.scale;
    if (bucket.gradient_dtype != flat.scalar_type()) {  // The sum reads only one type.
      bucket.pack(std::exchange(weight, 1));
      for (Span& span : bucket.spans) span.source = span.source ? span.target : nullptr;
    }
    char* const values = static_cast<char*>(flat.storage().mutable_data());
    char* const block =
        sum_.is_shared(values) ? values - SharedSum::header_bytes(bucket.spans.size()) : nullptr;
    started_.push_back({bucket.index, flat});
    sum_.post({bucket.index, block, values, flat.scalar_type(), flat.numel(), weight,
               std::move(bucket.spans)});
  }

  void do_own_share() override { not_summed_ = sum_.drain(); }

  // A bucket for which some rank found no shared memory goes through the process group.
  void finish() override {
    for (const SharedSum::PostedBucket& posted : std::exchange(not_summed_, {})) {
      pack(c10::kCPU, posted.dtype, posted.dtype, posted.weight, posted.slots);
      const auto is_it = [&](const auto& started) { return started.first == posted.bucket; };
      group_.start_sum(std::find_if(started_.begin(), started_.end(), is_it)->second);
      has_run_out_of_memory_ = true;
    }
    started_.clear();
    group_.finish_started();
  }

  bool has_run_out_of_memory() const override { return has_run_out_of_memory_; }

 private:
  SharedSum sum_;
  Group& group_;
  std::vector<std::pair<int, at::Tensor>> started_;  // This round's buckets, with their indices.
  std::vector<SharedSum::PostedBucket> not_summed_;
  bool has_run_out_of_memory_ = false;
};

}  // namespace

std::unique_ptr<Transport> make_shared_memory_transport(int descriptor, Group& group,
                                                        WaitMonitor& monitor) {
  return std::make_unique<SharedMemoryTransport>(descriptor, group, monitor);
}

}  // namespace flexreduce
