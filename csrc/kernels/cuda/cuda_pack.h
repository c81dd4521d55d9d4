#pragma once

#include "kernels/pack.h"

namespace flexreduce {

// False for a GPU whose architecture this build has no code for.
bool cuda_pack_runs_on(c10::Device device);

// `pack` in one launch for every grid::kBatchSpans spans.
void cuda_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans);

}  // namespace flexreduce
