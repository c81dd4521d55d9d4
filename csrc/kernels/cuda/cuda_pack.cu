#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>

#include "kernels/cuda/cuda_pack.h"
#include "kernels/grid.h"

namespace flexreduce {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(grid::kThreads)
    pack_kernel(const grid::Batch batch, const Math<From, To> scale) {
  grid::run_thread<From, To>(batch, scale, blockIdx.x, threadIdx.x);
}

template <class From, class To>
void launch_batches(c10::ArrayRef<Span> spans, double scale, cudaStream_t stream) {
  const bool is_copy = std::is_same_v<From, To> && scale == 1;
  grid::for_each_batch(spans, is_copy, [&](const grid::Batch& batch) {
    pack_kernel<From, To>
        <<<batch.tiles, grid::kThreads, 0, stream>>>(batch, static_cast<Math<From, To>>(scale));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
}

bool has_kernel_image(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, pack_kernel<float, float>) == cudaSuccess) return true;
  (void)cudaGetLastError();  // Or the next launch check would report it.
  return false;
}

}  // namespace

bool cuda_pack_runs_on(c10::Device device) {
  enum Answer { kNotAsked, kYes, kNo };
  static std::atomic<Answer> answers[C10_COMPILE_TIME_MAX_GPUS];
  std::atomic<Answer>& answer =
      answers[device.has_index() ? device.index() : c10::cuda::current_device()];
  if (answer == kNotAsked) answer = has_kernel_image(device) ? kYes : kNo;
  return answer == kYes;
}

void cuda_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans) {
  const c10::cuda::CUDAGuard guard(device);
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.index());
  visit_element_types(from, to, [&](auto source_type, auto target_type) {
    launch_batches<decltype(source_type), decltype(target_type)>(spans, scale, stream);
  });
}

}  // namespace flexreduce
