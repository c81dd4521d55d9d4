// The program that NVRTC compiles. NVRTC comes with no headers, so this first defines the few names
// that kernels/grid.h takes from the standard library and from c10.
#pragma once

using int32_t = int;
using int64_t = long;
using uintptr_t = unsigned long;

namespace std {

template <bool Condition, class IfTrue, class IfFalse>
struct conditional {
  using type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct conditional<false, IfTrue, IfFalse> {
  using type = IfFalse;
};
template <bool Condition, class IfTrue, class IfFalse>
using conditional_t = typename conditional<Condition, IfTrue, IfFalse>::type;

}  // namespace std

// Both types round to the nearest value, and to the even one in a tie, as c10's do.
namespace c10 {

struct Half {
  Half() = default;
  explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  unsigned short bits;
};

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned all = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
  }
  explicit operator float() const { return __uint_as_float(static_cast<unsigned>(bits) << 16); }

  unsigned short bits;
};

}  // namespace c10

#include "kernels/grid.h"

namespace flexreduce {

template <class From, class To>
__global__ void __launch_bounds__(grid::kThreads)
    pack_kernel(const grid::Batch batch, const Math<From, To> scale) {
  grid::run_thread<From, To>(batch, scale, blockIdx.x, threadIdx.x);
}

}  // namespace flexreduce
