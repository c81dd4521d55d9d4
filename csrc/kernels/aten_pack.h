#pragma once

#include "kernels/pack.h"

namespace flexreduce {

// `pack` by ATen's operators, for a device that has no kernel of ours.
void aten_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans);

}  // namespace flexreduce
