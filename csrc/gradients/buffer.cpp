#include "gradients/buffer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

namespace flexreduce {
namespace {

// On a CPU a large bucket gets pages of its own, since an old layout's would be holes in the heap.
at::Tensor zeros(int64_t count, const c10::TensorOptions& options) {
  constexpr size_t kLargeBytes = 128 << 10;
  const size_t bytes = count * options.dtype().itemsize();
  void* pages = MAP_FAILED;
  if (options.device().is_cpu() && bytes >= kLargeBytes) {
    pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
                 -1, 0);
  }
  if (pages == MAP_FAILED) return at::zeros({count}, options);
  return at::from_blob(pages, {count}, [bytes](void* start) { munmap(start, bytes); }, options);
}

}  // namespace

Buffer::Buffer(const Bucket& bucket, c10::Device device, c10::ScalarType dtype, SharedSum* shared)
    : element_bytes_(bucket.element_bytes), leases_(bucket.parameters.size()) {
  const int64_t header = SharedSum::header_bytes(bucket.parameters.size());
  if (shared) shared_block_ = shared->allocate(header + bucket.count * element_bytes_);
  const auto options = c10::TensorOptions(dtype).device(device);
  if (shared_block_) {
    values_ = shared_block_.get() + header;
    flat_ = at::from_blob(values_, {bucket.count}, [block = shared_block_](void*) {}, options);
  } else {
    flat_ = zeros(bucket.count, options);  // The padding travels, so it must hold no NaN.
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
  c10::TensorImpl& inside = *gradient.unsafeGetTensorImpl();
  inside.set_storage_keep_dtype(lease_storage(slot));
  inside.set_storage_offset(0);
  c10::VariableVersion& version = leases_[slot.position].version;
  if (version.enabled() && inside.version_counter().unique()) {
    inside.set_version_counter(std::move(version));
  }
}

c10::Storage Buffer::blank_storage() const {
  return {c10::Storage::use_byte_size_t{}, 0, c10::DataPtr(nullptr, flat_.device()),
          c10::GetAllocator(flat_.device().type()), /*resizable=*/true};
}

void Buffer::prepare_leases() {
  for (Lease& lease : leases_) {
    if (!lease.blank) lease.blank = blank_storage();
    if (!lease.version.enabled()) lease.version = c10::VariableVersion(0);
  }
}

c10::Storage Buffer::lease_storage(const Slot& slot) {
  Lease& lease = leases_[slot.position];
  TORCH_INTERNAL_ASSERT(!lease.is_out, "a slot was leased twice");
  lease.buffer = shared_from_this();
  lease.is_out = true;
  c10::Storage storage = lease.blank ? std::move(lease.blank) : blank_storage();
  storage.set_data_ptr_noswap({address(slot), &lease, end_lease, flat_.device()});
  storage.set_nbytes(slot.count * element_bytes_);
  return storage;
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

void Buffer::note_recorded_stream(const at::Tensor& leased, c10::Stream stream) {
  const auto* lease = static_cast<const Lease*>(leased.storage().data_ptr().get_context());
  Buffer& buffer = *lease->buffer;
  const std::lock_guard lock(buffer.recorded_mutex_);
  const std::pair record(lease, stream);
  if (!std::count(buffer.recorded_.begin(), buffer.recorded_.end(), record)) {
    buffer.recorded_.push_back(record);
  }
}

std::vector<c10::Stream> Buffer::take_recorded_streams() {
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
