// The test device's Python module, and a backend that treats streams as ProcessGroupNCCL does.
#include <c10/core/StreamGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device.h"

namespace sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// It holds its tensors until it is waited for, and a wait blocks a stream and not the host.
struct Work final : c10d::Work {
  Work(Tensors used, c10::Device device)
      : tensors(std::move(used)),
        device(device),
        end(timeline.record(lane(current_stream(device)))) {}

  bool wait(std::chrono::milliseconds timeout) override {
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
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(c10::intrusive_ptr<c10d::ProcessGroup> gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo->getBackend(c10::kCPU)) {}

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

 private:
  template <class Collective>
  WorkPtr run(const Tensors& tensors, Collective collective) {
    const c10::Device device = tensors[0].device();
    const c10::Stream own = stream_at(device, kStreamsPerDevice - 1);
    follow(own, current_stream(device));
    const c10::StreamGuard guard(own);
    Tensors plain;
    for (const at::Tensor& tensor : tensors) plain.push_back(touch(tensor, Timeline::kWrite));
    collective(plain)->wait();
    return c10::make_intrusive<Work>(tensors, device);
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace
}  // namespace sim

PYBIND11_MODULE(sim_device, module) {
  using namespace sim;
  install();
  module.def("backend", [](c10::intrusive_ptr<c10d::ProcessGroup> gloo) {
    return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Backend>(std::move(gloo)));
  });
  module.def("switch_to", [](int stream) { return std::exchange(current_streams[0], stream); });
  module.def("follow",
             [](int follower, int leader) { timeline.wait(follower, timeline.record(leader)); });
  module.def("record_stream", [](const at::Tensor& tensor, int stream) {
    timeline.keep_for(tensor.storage().data_ptr().get(), stream);
  });
  module.def("inspect",
             [](const at::Tensor& tensor) { return touch(tensor, Timeline::kInspect).clone(); });
  module.def("races", [] { return timeline.races(); });
  module.def("host_waits", [] { return timeline.host_waits(); });
}
