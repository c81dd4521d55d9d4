// Sends each bucket in the plan's few all-reduces and broadcasts, on the user's process group.
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "kernels/pack.h"
#include "transport/prices.h"

namespace flexreduce {
namespace {

// Runs of a bucket that travel back to back in one tensor.
class GatheredRuns {
 public:
  GatheredRuns(const at::Tensor& flat, const std::vector<Run>& runs) : flat_(flat) {
    int64_t count = 0;
    for (const Run& run : runs) count += run.count;
    gathered_ = at::empty({count}, flat.options());
    char* target = static_cast<char*>(gathered_.data_ptr());
    for (const Run& run : runs) {
      spans_.push_back(
          {static_cast<char*>(flat.data_ptr()) + run.offset * flat.itemsize(), target, run.count});
      target += run.count * flat.itemsize();
    }
    copy();
  }

  const at::Tensor& tensor() const { return gathered_; }

  void copy_back() {
    // It was allocated on the stream that launched the bucket, which may be another one.
    const c10::Device device = gathered_.device();
    if (!device.is_cpu())
      gathered_.record_stream(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    for (Span& span : spans_) span = {span.target, const_cast<void*>(span.source), span.count};
    copy();
  }

 private:
  void copy() const { pack(flat_.device(), flat_.scalar_type(), flat_.scalar_type(), 1, spans_); }

  at::Tensor flat_;
  at::Tensor gathered_;
  std::vector<Span> spans_;
};

class ProcessGroupTransport final : public Transport {
 public:
  explicit ProcessGroupTransport(Group& group) : group_(group) {
    abilities_.takes_packed_slots = true;
  }

  const char* name() const override { return "process_group"; }
  Policy policy(const Setting& setting) const override { return policy_for_group(setting, group_); }

  void start(OutgoingBucket bucket) override {
    bucket.pack(bucket.scale);  // Dividing first keeps a half-precision sum in range.
    const int partition = bucket.layout.buckets()[bucket.index].partition;
    for (const auto& [root, runs] : bucket.plan.transfers(bucket.layout, bucket.index)) {
      const at::Tensor tensor = runs.size() == 1
                                    ? bucket.flat.narrow(0, runs[0].offset, runs[0].count)
                                    : gathered_.emplace_back(bucket.flat, runs).tensor();
      root ? group_.start_broadcast(tensor, *root) : group_.start_sum(tensor, partition);
    }
  }

  void finish() override {
    group_.finish_started();
    for (GatheredRuns& runs : std::exchange(gathered_, {})) runs.copy_back();
  }

 private:
  Group& group_;
  std::vector<GatheredRuns> gathered_;
};

}  // namespace

std::unique_ptr<Transport> make_process_group_transport(Group& group) {
  return std::make_unique<ProcessGroupTransport>(group);
}

}  // namespace flexreduce
