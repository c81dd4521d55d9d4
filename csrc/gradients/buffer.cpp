#include "gradients/buffer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

namespace flexreduce {

Buffer::Buffer(const Bucket& bucket, c10::Device device, c10::ScalarType dtype, SharedSum* shared)
    : element_bytes_(bucket.element_bytes), leases_(bucket.parameters.size()) {
  const int64_t header = SharedSum::header_bytes(bucket.parameters.size());
  if (shared) shared_block_ = shared->allocate(header + bucket.count * element_bytes_);
  const auto options = c10::TensorOptions(dtype).device(device);
  if (shared_block_) {
    values_ = shared_block_.get() + header;
    flat_ = at::from_blob(values_, {bucket.count}, [block = shared_block_](void*) {}, options);
  } else {
    flat_ = at::zeros({bucket.count}, options);  // The padding travels, so it must hold no NaN.
    values_ = static_cast<char*>(flat_.data_ptr());
  }
}

bool Buffer::holds(const Slot& slot, const at::Tensor& gradient) const {
  return gradient.defined() && lender_of(gradient) == this &&
         gradient.const_data_ptr() == address(slot);
}

at::Tensor Buffer::lease(const Slot& slot, const Signature& signature) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(signature.dtype, at::kStrided, signature.device));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      lease_storage(slot), keys, c10::scalarTypeToTypeMeta(signature.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(signature.sizes, signature.strides);
  return tensor;
}

void Buffer::move_in(const Slot& slot, const at::Tensor& gradient) {
  gradient.unsafeGetTensorImpl()->set_storage_keep_dtype(lease_storage(slot));
  gradient.unsafeGetTensorImpl()->set_storage_offset(0);
}

c10::Storage Buffer::lease_storage(const Slot& slot) {
  Lease& lease = leases_[slot.position];
  TORCH_INTERNAL_ASSERT(!lease.is_out, "a slot was leased twice");
  lease.buffer = shared_from_this();
  lease.is_out = true;
  const c10::Device device = flat_.device();
  return {c10::Storage::use_byte_size_t{}, static_cast<size_t>(slot.count * element_bytes_),
          c10::DataPtr(address(slot), &lease, end_lease, device), c10::GetAllocator(device.type()),
          /*resizable=*/true};
}

void Buffer::end_lease(void* context) {
  auto* lease = static_cast<Lease*>(context);
  const std::shared_ptr<Buffer> buffer = std::move(lease->buffer);
  lease->is_out = false;
}

const Buffer* Buffer::lender_of(const at::Tensor& tensor) {
  if (!tensor.has_storage()) return nullptr;
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  if (memory.get_deleter() != end_lease) return nullptr;
  return static_cast<Lease*>(memory.get_context())->buffer.get();
}

}  // namespace flexreduce
