// Makes the timeline a torch device: streams, events, memory, and every operator by way of the CPU.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

#include "timeline.h"

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kPoolStream = kStreamsPerDevice - 2;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_streams{};
inline thread_local int operator_depth = 0;
inline std::atomic<int64_t> event_reads = 0;

inline c10::Device resolved(c10::Device device) {
  return {kType, device.has_index() ? device.index() : current_device};
}
inline c10::Stream stream_at(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolved(device), id);
}
inline c10::Stream current_stream(c10::Device device) {
  return stream_at(device, current_streams[resolved(device).index()]);
}
inline int lane(const c10::Stream& stream) {
  return stream.device_index() * kStreamsPerDevice + static_cast<int>(stream.id());
}
inline void follow(const c10::Stream& follower, const c10::Stream& leader) {
  timeline.wait(lane(follower), timeline.record(lane(leader)));
}
inline void release(void* memory) { timeline.release(memory); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = resolved(device).index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, resolved(device).index())};
  }
  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_at(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return stream_at(device, kPoolStream);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> made{0};
    return stream_at(device, 1 + made++ % (kPoolStream - 1));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_at(stream.device(),
                     std::exchange(current_streams[stream.device_index()], stream.id()));
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(timeline.record(lane(stream)))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) timeline.wait(lane(stream), *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  bool queryEvent(void* event) const override {
    ++event_reads;
    return static_cast<Clock*>(event)->back() <= now();
  }
  double elapsedTime(void* from, void* to, c10::DeviceIndex) const override {
    return (static_cast<Clock*>(to)->back() - static_cast<Clock*>(from)->back()) / 1e6;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    timeline.block_host(timeline.record(lane(stream)));
  }
  void synchronizeEvent(void* event) const override {
    timeline.block_host(*static_cast<Clock*>(event));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    if (memory.get_deleter() == release) timeline.keep_for(memory.get(), lane(stream));
  }
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = current_stream(kType);
    void* const memory = timeline.allocate(bytes, lane(stream));
    return {memory, memory, release, stream.device()};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
  // FSDP2 only ever resizes from nothing or to nothing, so there are no contents to keep.
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  }
};

// The same memory as a CPU tensor, after noting what the current stream does to it.
inline at::Tensor touch(const at::Tensor& tensor, Timeline::Use use) {
  if (tensor.is_cpu()) return tensor;
  const size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  timeline.access(tensor.data_ptr(), bytes, lane(current_stream(tensor.device())), use);
  at::Tensor plain =
      at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  plain._set_conj(tensor.is_conj());
  plain._set_neg(tensor.is_neg());
  return plain;
}

inline void block_host(c10::Device device) { Guard().synchronizeStream(current_stream(device)); }

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  // As in CUDA, a copy between devices is a barrier between their current streams.
  const bool crosses = !source.is_cpu() && !target.is_cpu() && source.device() != target.device();
  if (crosses) follow(current_stream(source.device()), current_stream(target.device()));
  const at::Tensor values = touch(source, Timeline::kRead);
  if (crosses) follow(current_stream(target.device()), current_stream(source.device()));
  touch(target, Timeline::kWrite).copy_(values);
  if (target.is_cpu() && !non_blocking && operator_depth == 0) block_host(source.device());
  return target;
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> layout, std::optional<at::Device> device,
                        std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  const at::Tensor shape = at::empty(sizes, at::kMeta, format);
  return empty_strided(sizes, shape.strides(), dtype, layout, device, pin);
}

inline at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  if (source.sizes() != target.sizes()) {
    at::TensorImpl& inside = *target.unsafeGetTensorImpl();
    inside.set_storage_keep_dtype(at::empty(source.sizes(), target.options()).storage());
    inside.set_sizes_contiguous(source.sizes());
  }
  return copy_from(source, target, false);
}

inline at::Scalar item(const at::Tensor& tensor) { return tensor.cpu().item(); }

inline at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset,
                               c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::TensorImpl& inside = *tensor.unsafeGetTensorImpl();
  inside.set_storage_keep_dtype(std::move(storage));
  inside.set_storage_offset(offset);
  if (strides.size() == sizes.size()) {
    inside.set_sizes_and_strides(sizes, strides);
  } else {
    inside.set_sizes_contiguous(sizes);
  }
  return tensor;
}

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

inline void on_cpu(const c10::OperatorHandle& call, torch::jit::Stack* stack) {
  ++operator_depth;
  at::native::cpu_fallback(call, stack);
  --operator_depth;
}

inline void install() {
  c10::SetAllocator(kType, new Allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

// torch would resolve a lazy conjugate or negation by a copy, which would come back here for ever.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, Negative, library) {
  library.impl("_copy_from", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}

}  // namespace sim
