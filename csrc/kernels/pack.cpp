#include "kernels/pack.h"

#include <c10/util/Exception.h>

#include "kernels/aten_pack.h"
#include "kernels/cpu/variants.h"
#include "kernels/cuda/cuda_pack.h"

namespace flexreduce {

void pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
          c10::ArrayRef<Span> spans) {
  if (from != to) {
    for (const Span& span : spans) {
      TORCH_CHECK(span.count == 0 || span.source != span.target, "pack cannot cast in place");
    }
  }
  if (device.is_cpu()) return cpu_variants().front().pack(from, to, scale, spans);
  if (device.is_cuda() && cuda_pack_runs_on(device, from, to)) {
    return cuda_pack(device, from, to, scale, spans);
  }
  aten_pack(device, from, to, scale, spans);
}

const char* pack_kernels(c10::Device device) {
  if (device.is_cpu()) return cpu_variants().front().name;
  if (device.is_cuda() && cuda_pack_runs_on(device, c10::kFloat, c10::kFloat)) return "cuda";
  return "aten";
}

}  // namespace flexreduce
