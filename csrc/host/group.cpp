#include "host/group.h"

#include <ATen/ops/empty.h>

#include <future>

namespace flexreduce {

bool is_gloo(c10d::ProcessGroup& group, c10::DeviceType type) {
  return group.getBackend(type)->getBackendName() == "gloo";
}

Group::Group(GroupPtr group, c10::Device comm_device, WaitMonitor& monitor,
             const std::vector<GroupPtr>& of_experts)
    : group_(std::move(group)), comm_device_(comm_device), monitor_(monitor) {
  for (c10::Device device : group_->getDeviceTypes()) device_types_.push_back(device.type());
  for (const GroupPtr& each : of_experts) of_experts_.emplace_back(each, comm_device, monitor);
}

bool Group::sums_experts_on(const c10d::ProcessGroup& other) const {
  return std::any_of(of_experts_.begin(), of_experts_.end(),
                     [&](const Group& each) { return each.is(&other); });
}

at::Tensor Group::on_served_device(const at::Tensor& tensor) const {
  const bool has_backend = is_written_in_python() || has_backend_for(tensor.device().type());
  // NCCL serves only one GPU if it was given a `device_id`, and always from torch 2.15.
  const bool is_on_another_card = group_->getBoundDeviceId() && !tensor.is_cpu() &&
                                  !comm_device_.is_cpu() && tensor.device() != comm_device_;
  return has_backend && !is_on_another_card ? tensor : tensor.to(comm_device_);
}

void Group::start_sum(const at::Tensor& tensor, int partition) {
  if (is_alone_in(partition)) return;
  if (partition > 0) return of_experts_[partition - 1].start_sum(tensor);
  std::vector<at::Tensor> carried{on_served_device(tensor)};
  // Both of torch's NCCL backends make their own stream wait for the current one before they start,
  // and hold the tensor until `wait`.
  started_.push_back({group_->allreduce(carried), tensor, carried[0]});
}

void Group::start_broadcast(const at::Tensor& tensor, int root) {
  std::vector<at::Tensor> carried{on_served_device(tensor)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  started_.push_back({group_->broadcast(carried, options), tensor, carried[0]});
}

bool Group::has_backend_for(c10::DeviceType type) const {
  return std::count(device_types_.begin(), device_types_.end(), type) > 0;
}

bool Group::uses_gloo_for(c10::DeviceType type) const {
  return has_backend_for(type) && is_gloo(*group_, type);
}

void Group::finish_started() {
  for (const auto& [work, tensor, carried] : started_) {
    await(*work, carried.device());
    if (!carried.is_same(tensor)) tensor.copy_(carried);
  }
  started_.clear();
  for (Group& each : of_experts_) each.finish_started();
}

at::Tensor Group::gather(const at::Tensor& mine) {
  std::vector<at::Tensor> inputs{on_served_device(mine).contiguous()};
  std::vector<int64_t> sizes{group_->getSize()};
  sizes.insert(sizes.end(), mine.sizes().begin(), mine.sizes().end());
  const at::Tensor all = at::empty(sizes, inputs[0].options());
  std::vector<std::vector<at::Tensor>> outputs{all.unbind()};
  await(*group_->allgather(outputs, inputs), all.device());
  return all.to(mine.device());
}

void Group::await(c10d::Work& work, c10::Device device) {
  // These waits block the host, so they must be watched. NCCL's only orders a stream.
  if (device.is_cpu() || uses_gloo_for(device.type())) block_until_complete(work);
  try {
    // With no timeout, WorkNCCL::wait only makes the current stream wait. With one it would block.
    work.wait();
  } catch (const std::exception& error) {
    throw GroupError(error.what());
  }
}

void Group::await(const FuturePtr& future) {
  block_until_complete(*future);
  // A CUDA future completes when its work is enqueued, and `wait` makes the current streams follow.
  future->waitAndThrow();
}

void Group::block_until_complete(c10d::Work& work) {
  if (work.isCompleted()) return;
  FuturePtr future;
  try {
    future = work.getFuture();
  } catch (const c10::Error&) {  // Not every backend has futures: `wait` will block instead.
  }
  if (future) block_until_complete(*future);
}

void Group::block_until_complete(c10::ivalue::Future& future) {
  if (future.completed()) return;
  // Unlike torch's future, the standard one can be awaited for a limited time.
  const auto promise = std::make_shared<std::promise<void>>();
  const std::future<void> signal = promise->get_future();
  future.addCallback([promise](c10::ivalue::Future&) { promise->set_value(); });
  // A future counts as complete before its callbacks have run, and an earlier one may block.
  for (Wait wait(monitor_); !future.completed(); wait.tick()) {
    if (signal.wait_for(Wait::kTick) == std::future_status::ready) return;
  }
}

}  // namespace flexreduce
