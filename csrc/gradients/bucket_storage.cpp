#include "gradients/bucket_storage.h"

#include <ATen/ops/from_blob.h>

namespace flexreduce {

BucketStorage::BucketStorage(const Bucket& bucket, at::Tensor flat)
    : element_bytes_(bucket.element_bytes),
      flat_(std::move(flat)),
      values_(static_cast<char*>(flat_.storage().mutable_data())),
      leases_(bucket.parameters.size()) {}

bool BucketStorage::holds(const Slot& slot, const at::Tensor& gradient) const {
  return gradient.defined() && lender_of(gradient) == this &&
         gradient.const_data_ptr() == address(slot);
}

at::Tensor BucketStorage::lease(const Slot& slot, const Signature& signature) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(signature.dtype, at::kStrided, signature.device));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      lease_storage(slot), keys, c10::scalarTypeToTypeMeta(signature.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(signature.sizes, signature.strides);
  return tensor;
}

void BucketStorage::move_in(const Slot& slot, const at::Tensor& gradient) {
  c10::TensorImpl& inside = *gradient.unsafeGetTensorImpl();
  inside.set_storage_keep_dtype(lease_storage(slot));
  inside.set_storage_offset(0);
  c10::VariableVersion& version = leases_[slot.index_in_bucket].version;
  if (version.enabled() && inside.version_counter().unique()) {
    inside.set_version_counter(std::move(version));
  }
}

c10::Storage BucketStorage::blank_storage() const {
  return {c10::Storage::use_byte_size_t{}, 0, c10::DataPtr(nullptr, flat_.device()),
          c10::GetAllocator(flat_.device().type()), /*resizable=*/true};
}

void BucketStorage::prepare_leases() {
  for (Lease& lease : leases_) {
    if (!lease.blank) lease.blank = blank_storage();
    if (!lease.version.enabled()) lease.version = c10::VariableVersion(0);
  }
}

c10::Storage BucketStorage::lease_storage(const Slot& slot) {
  Lease& lease = leases_[slot.index_in_bucket];
  TORCH_INTERNAL_ASSERT(!lease.is_out, "a slot was leased twice");
  lease.buffer = shared_from_this();
  lease.is_out = true;
  c10::Storage storage = lease.blank ? std::move(lease.blank) : blank_storage();
  storage.set_data_ptr_noswap({address(slot), &lease, end_lease, flat_.device()});
  storage.set_nbytes(slot.count * element_bytes_);
  return storage;
}

void BucketStorage::end_lease(void* context) {
  auto* lease = static_cast<Lease*>(context);
  const std::shared_ptr<BucketStorage> buffer = std::move(lease->buffer);
  lease->is_out = false;
}

const BucketStorage* BucketStorage::lender_of(const at::Tensor& tensor) {
  if (!has_own_memory(tensor)) return nullptr;
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  if (memory.get_deleter() != end_lease) return nullptr;
  return static_cast<Lease*>(memory.get_context())->buffer.get();
}

at::Tensor BucketStorage::as_part_of_buffer(const at::Tensor& leased) const {
  const int64_t slot_start = static_cast<const char*>(leased.storage().data()) - values_;
  return at::for_blob(values_, leased.sizes())
      .strides(leased.strides())
      .storage_offset(slot_start / leased.element_size() + leased.storage_offset())
      .deleter([leased](void*) {})
      .options(leased.options())
      .target_device(leased.device())
      .make_tensor();
}

void BucketStorage::note_recorded_stream(const at::Tensor& leased, c10::Stream stream) {
  const auto* lease = static_cast<const Lease*>(leased.storage().data_ptr().get_context());
  BucketStorage& buffer = *lease->buffer;
  const std::lock_guard lock(buffer.recorded_mutex_);
  const std::pair record(lease, stream);
  if (!std::count(buffer.recorded_.begin(), buffer.recorded_.end(), record)) {
    buffer.recorded_.push_back(record);
  }
}

std::vector<c10::Stream> BucketStorage::take_recorded_streams() {
  const std::lock_guard lock(recorded_mutex_);
  const auto ended = std::partition(recorded_.begin(), recorded_.end(),
                                    [](const auto& record) { return record.first->is_out.load(); });
  std::vector<c10::Stream> streams;
  for (auto record = ended; record != recorded_.end(); ++record) {
    if (!std::count(streams.begin(), streams.end(), record->second)) {
      streams.push_back(record->second);
    }
  }
  recorded_.erase(ended, recorded_.end());
  return streams;
}

}  // namespace flexreduce
