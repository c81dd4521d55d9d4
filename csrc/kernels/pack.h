// Pack: one pass that scales, casts and zero-fills many tensors.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include "kernels/span.h"

namespace flexreduce {

// Sets target = source * scale over every span, in order on the device's current stream.
// `from` and `to` are each Double, Float, BFloat16 or Half; a complex number is two elements.
void pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
          c10::ArrayRef<Span> spans);

// The kernels that `pack` uses there: "cuda", "aten", or the CPU's, such as "avx2".
const char* pack_kernels(c10::Device device);

}  // namespace flexreduce
