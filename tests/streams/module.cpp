// The test device's Python module, and a backend that treats streams as ProcessGroupNCCL does.
#include <c10/core/StreamGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

namespace sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The simulation computes a collective when it is issued. One that no peer will match must instead
// stay in flight without blocking the host, and the test says when that begins.
std::atomic<bool> are_peers_absent{false};
// If it is set, a collective starts when the last rank's stream reaches it, and takes this long.
std::optional<int64_t> collective_nanoseconds;

// It holds its tensors until it is waited for, and a wait blocks a stream and not the host.
struct Work final : c10d::Work {
  Work(Tensors used, c10::Device device)
      : tensors(std::move(used)),
        device(device),
        end(timeline.record(lane(current_stream(device)))) {}

  // Without a wait, NCCL's watchdog keeps the tensors until the collective has finished.
  ~Work() override {
    for (at::Tensor tensor : is_waited_for ? Tensors() : tensors) {
      record_stream(tensor, stream_at(device, kStreamsPerDevice - 1));
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    is_waited_for = true;
    timeline.wait(lane(current_stream(device)), end);
    if (timeout != kNoTimeout) timeline.block_host(end);
    return true;
  }

  std::vector<at::Tensor> result() override { return tensors; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::StreamGuard guard(stream_at(device, kStreamsPerDevice - 1));
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), std::vector{device});
    future->markCompleted(tensors);
    return future;
  }

  const Tensors tensors;
  const c10::Device device;
  const Clock end;
  bool is_waited_for = false;
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(c10::intrusive_ptr<c10d::Backend> gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  // NCCL's shutdown waits for the collectives in flight, and only an abort ends those.
  void shutdown() override {
    while (has_stuck_collective_) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  void abort() override { has_stuck_collective_ = false; }

  const std::string getBackendName() const override { return "simccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run(tensors, [&](Tensors& plain) { return gloo_->allreduce(plain, options); });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run(tensors, [&](Tensors& plain) { return gloo_->broadcast(plain, options); });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    Tensors all = outputs[0];
    all.push_back(inputs[0]);
    return run(all, [&](Tensors& plain) {
      std::vector<Tensors> received{{plain.begin(), plain.end() - 1}};
      Tensors sent{plain.back()};
      return gloo_->allgather(received, sent, options);
    });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return run({output, input},
               [&](Tensors& plain) { return gloo_->_allgather_base(plain[0], plain[1], options); });
  }

  // DTensor gathers with this, one tensor at a time.
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(inputs.size() == 1);
    return _allgather_base(outputs[0], inputs[0], options);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run({output, input}, [&](Tensors& plain) {
      return gloo_->_reduce_scatter_base(plain[0], plain[1], options);
    });
  }

 private:
  template <class Collective>
  WorkPtr run(const Tensors& tensors, Collective collective) {
    const c10::Device device = tensors[0].device();
    TORCH_CHECK(getBoundDeviceId().value_or(device) == device, "Expected tensor on ",
                *getBoundDeviceId(), " but found tensor on ", device);
    const c10::Stream own = stream_at(device, kStreamsPerDevice - 1);
    follow(own, current_stream(device));
    const c10::StreamGuard guard(own);
    Tensors plain;
    for (const at::Tensor& tensor : tensors) plain.push_back(touch(tensor, Timeline::kWrite));
    if (are_peers_absent) {
      has_stuck_collective_ = true;
    } else {
      collective(plain)->wait();
    }
    if (collective_nanoseconds) {
      Clock end = timeline.record(lane(own));
      Tensors start{at::from_blob(&end.back(), {1}, at::TensorOptions(at::kLong))};
      gloo_->allreduce(start, {c10d::ReduceOp::MAX})->wait();
      end.back() += *collective_nanoseconds;
      timeline.wait(lane(own), end);
    }
    return c10::make_intrusive<Work>(tensors, device);
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  std::atomic<bool> has_stuck_collective_{false};
};

}  // namespace
}  // namespace sim

PYBIND11_MODULE(sim_device, module) {
  using namespace sim;
  install();
  module.def("backend", [](c10::intrusive_ptr<c10d::Backend> gloo) {
    return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Backend>(std::move(gloo)));
  });
  module.def("bind", [](c10::intrusive_ptr<c10d::Backend> backend, c10::Device device) {
    backend->setBoundDeviceId(device);
  });
  module.def("switch_to", [](int stream) { return std::exchange(current_streams[0], stream); });
  module.def("follow",
             [](int follower, int leader) { timeline.wait(follower, timeline.record(leader)); });
  module.def("record_stream", [](const at::Tensor& tensor, int stream) {
    tensor.record_stream(stream_at(tensor.device(), stream));
  });
  module.def("allow_order_after_freeing", [] { timeline.allow_order_after_freeing(); });
  module.def("expect_no_peers", [] { are_peers_absent = true; });
  module.def("inspect",
             [](const at::Tensor& tensor) { return touch(tensor, Timeline::kInspect).clone(); });
  module.def("spend", [](double seconds) {
    timeline.spend(lane(current_stream(kType)), static_cast<int64_t>(1e9 * seconds));
  });
  module.def("time_collectives", [](double seconds) { collective_nanoseconds = 1e9 * seconds; });
  module.def("event_reads", [] { return event_reads.load(); });
  module.def("races", [] { return timeline.races(); });
  module.def("host_waits", [] { return timeline.host_waits(); });
}
