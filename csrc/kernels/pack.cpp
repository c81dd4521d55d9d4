#include "kernels/pack.h"

#include <c10/util/Exception.h>

#include "kernels/aten_pack.h"
#include "kernels/cpu/variants.h"

#ifdef FLEXREDUCE_CUDA
#include "kernels/cuda/cuda_pack.h"
#endif

namespace flexreduce {

void pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
          c10::ArrayRef<Span> spans) {
  if (from != to) {
    for (const Span& span : spans) {
      TORCH_CHECK(span.count == 0 || span.source != span.target, "pack cannot cast in place");
    }
  }
  if (device.is_cpu()) return cpu_variants().front().pack(from, to, scale, spans);
#ifdef FLEXREDUCE_CUDA
  if (device.is_cuda() && cuda_pack_runs_on(device)) {
    return cuda_pack(device, from, to, scale, spans);
  }
#endif
  aten_pack(device, from, to, scale, spans);
}

const char* pack_kernels(c10::Device device) {
  if (device.is_cpu()) return cpu_variants().front().name;
#ifdef FLEXREDUCE_CUDA
  if (device.is_cuda() && cuda_pack_runs_on(device)) return "cuda";
#endif
  return "aten";
}

}  // namespace flexreduce
