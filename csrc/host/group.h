// The user's process group, which carries gradients between machines.
#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "host/wait.h"

namespace flexreduce {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// The group itself reported an error, which may have been caused by a peer's death.
struct GroupError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The group must have a backend for that type of device.
bool is_gloo(c10d::ProcessGroup& group, c10::DeviceType type);

class Group {
 public:
  // Tensors on a device that the group does not serve travel through `comm_device`, which is the
  // device of the module's first parameter.
  // `of_experts` has this rank's group in each partition (see schedule/experts.h).
  Group(GroupPtr group, c10::Device comm_device, WaitMonitor& monitor,
        const std::vector<GroupPtr>& of_experts = {});

  const GroupPtr& process_group() const { return group_; }
  int rank() const { return group_->getRank(); }
  int size() const { return group_->getSize(); }
  c10::Device comm_device() const { return comm_device_; }
  bool is(const c10d::ProcessGroup* other) const { return group_.get() == other; }
  bool sums_experts_on(const c10d::ProcessGroup& other) const;
  int size_in(int partition) const {
    return (partition ? of_experts_[partition - 1] : *this).size();
  }
  bool is_alone_in(int partition) const { return partition > 0 && size_in(partition) == 1; }
  bool uses_gloo_for(c10::DeviceType type) const;
  // Such a group lists no devices, and its collectives bypass torch's dispatcher.
  bool is_written_in_python() const { return device_types_.empty(); }

  // These start a collective in place, ordered after the work on the tensor's current stream.
  void start_sum(const at::Tensor& tensor, int partition = 0);
  void start_broadcast(const at::Tensor& tensor, int root);
  // Orders the current streams after every one that was started. Gloo also blocks the host.
  void finish_started();
  // Every rank's tensor, stacked.
  at::Tensor gather(const at::Tensor& mine);
  void await(c10d::Work& work, c10::Device device);
  void await(const FuturePtr& future);
  // Blocks the host, and tells the monitor meanwhile. It leaves an error for `wait` to raise.
  void block_until_complete(c10d::Work& work);

 private:
  struct Started {
    c10::intrusive_ptr<c10d::Work> work;
    at::Tensor tensor;
    at::Tensor carried;
  };

  bool has_backend_for(c10::DeviceType type) const;
  at::Tensor on_served_device(const at::Tensor& tensor) const;
  void block_until_complete(c10::ivalue::Future& future);

  const GroupPtr group_;
  const c10::Device comm_device_;
  std::vector<c10::DeviceType> device_types_;
  WaitMonitor& monitor_;
  std::vector<Started> started_;
  std::vector<Group> of_experts_;
};

}  // namespace flexreduce
