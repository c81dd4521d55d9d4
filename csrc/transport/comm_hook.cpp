// Hands each whole bucket to the hook that the user gave to `register_comm_hook`.
#include "timing/step_timer.h"
#include "transport/transport.h"

namespace flexreduce {
namespace {

class CommHookTransport final : public Transport {
 public:
  CommHookTransport(std::unique_ptr<c10d::CommHookInterface> hook, CommHookUse use, Group& group)
      : hook_(std::move(hook)), use_(use), group_(group) {
    abilities_.allows_repair = false;  // A hook may keep state or step the optimizer.
    abilities_.averages_beyond_group = use.averages_beyond_group;
  }

  const char* name() const override { return "comm_hook"; }

  // A hook expects DDP's buckets: gradients back to back, in the sizes that were asked for.
  Policy policy(const Setting& setting) const override {
    Policy policy;
    policy.sizes.capacities = setting.capacities_or({kMiB, 25 * kMiB});
    policy.has_fixed_layout = true;
    policy.keeps_first_layout = use_.keeps_first_layout;
    return policy;
  }

  void start(OutgoingBucket bucket) override {
    bucket.pack(bucket.hook_scale);
    std::vector<size_t> offsets, lengths;
    std::vector<c10::IntArrayRef> sizes;
    std::vector<at::Tensor> parameters;
    for (int parameter : bucket.layout.buckets()[bucket.index].parameters) {
      const BucketMember member = bucket.member(parameter);
      offsets.push_back(bucket.layout.slot(parameter).offset);
      lengths.push_back(bucket.layout.slot(parameter).count);
      sizes.push_back(member.gradient_sizes);
      parameters.push_back(member.parameter);
    }
    c10d::GradBucket grad_bucket(bucket.index, bucket.layout.buckets().size(), bucket.flat, offsets,
                                 lengths, sizes, parameters, std::nullopt);
    const StepTimer::Blocked blocked;  // A hook may wait for its peers, as PowerSGD's does.
    calls_.push_back({hook_->runHook(grad_bucket), bucket.flat});
  }

  void finish() override {
    for (const auto& [future, flat] : std::exchange(calls_, {})) {
      group_.await(future);
      const at::Tensor result = hook_->parseHookResult(future->value());
      TORCH_CHECK(result.numel() == flat.numel(), "the comm hook returned ", result.numel(),
                  " elements for a bucket of ", flat.numel());
      if (result.const_data_ptr() != flat.const_data_ptr()) flat.copy_(result.reshape({-1}));
    }
  }

 private:
  const std::unique_ptr<c10d::CommHookInterface> hook_;
  const CommHookUse use_;
  Group& group_;
  std::vector<std::pair<FuturePtr, at::Tensor>> calls_;  // Each with its bucket.
};

}  // namespace

std::unique_ptr<Transport> make_comm_hook_transport(std::unique_ptr<c10d::CommHookInterface> hook,
                                                    CommHookUse use, Group& group) {
  return std::make_unique<CommHookTransport>(std::move(hook), use, group);
}

}  // namespace flexreduce
