// The CPU kernels, built once for each instruction set. Every variant gives the same bits, apart
// from the payload of a NaN.
#pragma once

#include "kernels/reduce.h"
#include "kernels/span.h"

namespace flexreduce {

struct CpuVariant {
  const char* name;
  void (*pack)(c10::ScalarType from, c10::ScalarType to, double scale, c10::ArrayRef<Span> spans);
  decltype(&flexreduce::weighted_sum) weighted_sum;
};

// The variants that this processor can run, fastest first.
c10::ArrayRef<CpuVariant> cpu_variants();

}  // namespace flexreduce
