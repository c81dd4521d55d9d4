// The runtime's calls that allocate, copy and set memory.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "cuda/devices.h"
#include "cuda/errors.h"
#include "device/capture.h"
#include "device/costs.h"
#include "device/reports.h"

using namespace emulator;

namespace {

constexpr size_t kPageBytes = 4096, kLargePageBytes = 2 << 20, kPinnedAlignment = 512;

auto& mutex = *new std::mutex;
auto& allocations = *new std::map<const void*, size_t>;  // Device memory and pinned memory.
size_t next_offset[kMostDevices];

// An address is never used twice, and a gap follows each allocation, so a stray access crashes.
cudaError_t allocate(void** address, size_t bytes, size_t alignment) {
  const std::lock_guard lock(mutex);
  const int device = current_device();
  use_context(device);
  const size_t offset = (next_offset[device] / alignment + 1) * alignment;
  if (bytes > kCardBytes || offset + bytes > kAddressesPerDevice)
    return remember(cudaErrorMemoryAllocation);
  next_offset[device] = offset + bytes;
  *address = reinterpret_cast<void*>(kFirstAddress + device * kAddressesPerDevice + offset);
  void* real = mmap(readable(*address), bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
  if (real == MAP_FAILED) return remember(cudaErrorMemoryAllocation);
  allocations[*address] = bytes;
  // Fresh memory reads as NaN, so that a read before the first write shows.
  if (!is_timing()) std::memset(real, 0xff, bytes);
  return cudaSuccess;
}

size_t forget(const void* address) {
  const std::lock_guard lock(mutex);
  const auto entry = allocations.extract(address);
  return entry ? entry.mapped() : 0;
}

bool is_pinned(const void* address) {
  const std::lock_guard lock(mutex);
  const auto after = allocations.upper_bound(address);
  if (on_device(address) || after == allocations.begin()) return false;
  const auto [begin, bytes] = *std::prev(after);
  return address < static_cast<const char*>(begin) + bytes;
}

bool is_pageable(const void* address) { return !on_device(address) && !is_pinned(address); }

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (!may_synchronise()) return remember(refuse_in_capture("cudaMalloc"));
  return allocate(address, bytes, kLargePageBytes);
}
cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  if (!may_synchronise()) return remember(refuse_in_capture("cudaFree"));
  count("host waits");
  host_waits_for_device(device_of(address));
  munmap(readable(address), forget(address));
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kCardBytes;
  return cudaSuccess;
}

// These serve torch's cudaMallocAsync allocator.
cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream) {
  if (!capture_of(stream)) return allocate(address, bytes, kPageBytes);
  fault("not emulated: cudaMallocAsync in a capture");
  return remember(cudaErrorNotSupported);
}
// A free counts as a write, so a use that it does not follow is a race even if nothing reuses the
// memory. The pages stay mapped, as in a pool, so that such a use does not crash.
cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  const size_t bytes = forget(address);
  launch(stream, "cudaFreeAsync", {{address, bytes, true}},
         [=] { madvise(readable(address), bytes, MADV_FREE); });
  return cudaSuccess;
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = reinterpret_cast<cudaMemPool_t>(&next_offset[device]);
  return cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) {
  return cudaSuccess;
}
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  const std::lock_guard lock(mutex);
  allocations[address] = bytes;
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* address) {
  forget(address);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  if (!may_synchronise()) return remember(refuse_in_capture("cudaHostAlloc"));
  *address =
      std::aligned_alloc(kPinnedAlignment, (bytes / kPinnedAlignment + 1) * kPinnedAlignment);
  return cudaHostRegister(*address, bytes, 0);
}
cudaError_t cudaFreeHost(void* address) {
  forget(address);
  std::free(address);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* about, const void* address) {
  *about = {};
  if (is_pinned(address)) about->type = cudaMemoryTypeHost;
  if (on_device(address)) {
    about->type = cudaMemoryTypeDevice;
    about->device = device_of(address);
  }
  return cudaSuccess;
}

// Pageable memory is read, or written, before the call returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  std::shared_ptr<std::string> staged;
  if (is_pageable(from)) staged = std::make_shared<std::string>(readable(from), bytes);
  submit_kernel(stream, "a copy", {{from, bytes, false}, {to, bytes, true}}, [=] {
    spend(kernel_seconds(2 * bytes));
    if (!skips(bytes)) std::memmove(readable(to), staged ? staged->data() : readable(from), bytes);
  });
  return is_pageable(to) ? cudaStreamSynchronize(stream) : cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status == cudaSuccess ? cudaStreamSynchronize(nullptr) : status;
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  submit_kernel(stream, "a memset", {{to, bytes, true}}, [=] {
    spend(kernel_seconds(bytes));
    if (!skips(bytes)) std::memset(readable(to), value, bytes);
  });
  return cudaSuccess;
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

}  // extern "C"
