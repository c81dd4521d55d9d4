#include "kernels/cuda/cuda_pack.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "kernels/batches.h"
#include "kernels/cuda/cuda_library.h"
#include "kernels/cuda/nvrtc.h"
#include "kernels/element_types.h"

namespace flexreduce {
namespace {

struct CudaDriver {
  using Handle = void*;
  static constexpr int kMajorVersion = 75, kMinorVersion = 76;  // Of CUdevice_attribute.

  at::DynamicLibrary library{"libcuda.so.1"};
  CudaFunction<unsigned> initialize{library, "cuInit"};
  CudaFunction<int*, int> get_device{library, "cuDeviceGet"};
  CudaFunction<int*, int, int> get_attribute{library, "cuDeviceGetAttribute"};
  CudaFunction<Handle*> get_context{library, "cuCtxGetCurrent"};
  CudaFunction<Handle> set_context{library, "cuCtxSetCurrent"};
  CudaFunction<Handle*, int> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  CudaFunction<Handle*, const void*, void*, void*, unsigned, void*, void*, unsigned> load{
      library, "cuLibraryLoadData"};
  CudaFunction<Handle*, Handle, const char*> get_kernel{library, "cuLibraryGetKernel"};
  CudaFunction<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
               void**, void**>
      launch{library, "cuLaunchKernel"};

  int device_at(c10::DeviceIndex index) const {
    int device = 0;
    initialize(0);
    get_device(&device, index);
    return device;
  }

  int architecture_of(c10::DeviceIndex index) const {
    int major = 0, minor = 0;
    get_attribute(&major, kMajorVersion, device_at(index));
    get_attribute(&minor, kMinorVersion, device_at(index));
    return 10 * major + minor;
  }

  // A thread has no context until it calls the CUDA runtime, and the default stream needs one.
  void ensure_context(c10::DeviceIndex index) const {
    Handle context = nullptr;
    get_context(&context);
    if (context != nullptr) return;
    retain_primary_context(&context, device_at(index));
    set_context(context);
  }
};

const CudaDriver& cuda_driver() {
  static const CudaDriver& loaded = *new CudaDriver;
  return loaded;
}

// A job uses one or two casts of the sixteen, so each is compiled when it is first needed.
CudaDriver::Handle pack_kernel_for(c10::DeviceIndex index, c10::ScalarType from,
                                   c10::ScalarType to) {
  static std::mutex mutex;
  static auto& kernels =
      *new std::map<std::tuple<int, c10::ScalarType, c10::ScalarType>, CudaDriver::Handle>;
  const std::lock_guard<std::mutex> lock(mutex);
  CudaDriver::Handle& kernel = kernels[{index, from, to}];
  if (kernel == nullptr) {
    const CudaDriver& driver = cuda_driver();
    const CompiledKernel compiled = compile_pack_kernel(driver.architecture_of(index), from, to);
    CudaDriver::Handle library = nullptr;
    driver.load(&library, compiled.image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    driver.get_kernel(&kernel, library, compiled.name.c_str());
  }
  return kernel;
}

c10::DeviceIndex cuda_index_of(c10::Device device) {
  return device.has_index() ? device.index()
                            : c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice().index();
}

}  // namespace

bool cuda_pack_runs_on(c10::Device device, c10::ScalarType from, c10::ScalarType to) {
  // On ROCm, torch calls AMD's devices "cuda" too.
  static std::atomic<bool> is_usable = !at::detail::getCUDAHooks().hasROCM();
  if (!is_usable) return false;
  visit_element_types(from, to, [](auto, auto) {});  // A bad dtype is no failure of the kernel's.
  try {
    pack_kernel_for(cuda_index_of(device), from, to);
    return true;
  } catch (const c10::Error& error) {
    if (is_usable.exchange(false)) {
      TORCH_WARN(
          "flexreduce could not load its CUDA kernel, so it uses ATen's, which are as exact "
          "but take a launch for each parameter. ",
          error.what_without_backtrace());
    }
    return false;
  }
}

void cuda_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans) {
  const c10::Device card(c10::kCUDA, cuda_index_of(device));
  const c10::DeviceGuard guard(card);
  const CudaDriver::Handle kernel = pack_kernel_for(card.index(), from, to);
  const CudaDriver::Handle stream =
      c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(card).native_handle();
  cuda_driver().ensure_context(card.index());
  visit_element_types(from, to, [&](auto source, auto target) {
    auto factor = static_cast<Math<decltype(source), decltype(target)>>(scale);
    grid::for_each_batch(spans, from == to && scale == 1, [&](grid::Batch& batch) {
      void* arguments[] = {&batch, &factor};
      cuda_driver().launch(kernel, batch.tiles, 1, 1, grid::kThreads, 1, 1, 0, stream, arguments,
                           nullptr);
    });
  });
}

}  // namespace flexreduce
