#include "gradients/lookups.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace flexreduce {

void Lookups::add(const at::Tensor& indices) {
  const at::Tensor flat = indices.to(at::kLong).contiguous();
  indices_.push_back(flat.to(at::kCPU, at::kLong, /*non_blocking=*/true, /*copy=*/true));
  if (flat.is_cpu()) return;
  const c10::impl::VirtualGuardImpl guard(flat.device().type());
  copied_.emplace_back(guard.type()).record(guard.getStream(flat.device()));
}

Bits Lookups::rows(int64_t count) const {
  for (const c10::Event& event : copied_) event.synchronize();
  Bits rows;
  for (const at::Tensor& indices : indices_) {
    for (int64_t row : at::IntArrayRef(indices.const_data_ptr<int64_t>(), indices.numel())) {
      if (0 <= row && row < count) rows.set(row);  // A GPU reports a bad index only later.
    }
  }
  return rows;
}

at::Tensor index_tensor(const Bits& rows, c10::Device device) {
  const at::Tensor indices =
      at::empty({rows.count()}, c10::TensorOptions(at::kLong).pinned_memory(!device.is_cpu()));
  int64_t* next = indices.mutable_data_ptr<int64_t>();
  rows.for_each([&](int row) { *next++ = row; });
  return indices.to(device, at::kLong, /*non_blocking=*/true);
}

}  // namespace flexreduce
