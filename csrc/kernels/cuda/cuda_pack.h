#pragma once

#include "kernels/pack.h"

namespace flexreduce {

// Compiles and loads the kernel for this cast, if that has not been done. A failure gives one
// warning, and from then on the answer is false for every cast.
bool cuda_pack_runs_on(c10::Device device, c10::ScalarType from, c10::ScalarType to);

// `pack` in one launch for every grid::kBatchSpans spans.
void cuda_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans);

}  // namespace flexreduce
