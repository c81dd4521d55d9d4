// Sums each run of planned slots with one all-reduce on the user's process group.
#include "transport/transport.h"

namespace flexreduce {
namespace {

class ProcessGroupTransport final : public Transport {
 public:
  explicit ProcessGroupTransport(Group& group) : group_(group) {}

  const char* name() const override { return "process_group"; }

  Policy policy(const Setting& setting) const override {
    int64_t capacity = 25 * kMiB;  // DDP's size, which suits NCCL and loopback.
    if (setting.is_all_on_cpu && !setting.is_one_host) {
      // Small buckets keep a slow link busy, but a ring sends each in as many pieces as it has
      // ranks.
      capacity = std::clamp(group_.size() * kMiB / 2, kMiB, capacity);
    }
    Policy policy;
    policy.sizes.capacities = setting.capacities_or({kMiB, capacity});
    policy.sizes.last = std::min(kMiB, policy.sizes.capacities.back());
    policy.sizes.alignment = 16;
    policy.can_close_before_launching = setting.is_all_on_cpu && group_.uses_gloo_for(c10::kCPU);
    return policy;
  }

  void start(OutgoingBucket bucket) override {
    bucket.pack(bucket.scale);  // Dividing first keeps a half-precision sum in range.
    for (const Run& run : bucket.layout.runs(bucket.index, bucket.plan)) {
      group_.start_sum(bucket.flat.narrow(0, run.offset, run.count));
    }
  }

  void finish() override { group_.finish_sums(); }

 private:
  Group& group_;
};

const TransportRegistration kProcessGroup("process_group",
                                          [](Group& group) -> std::unique_ptr<Transport> {
                                            return std::make_unique<ProcessGroupTransport>(group);
                                          });

}  // namespace
}  // namespace flexreduce
