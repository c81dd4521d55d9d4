// What happens to one element. The CPU and CUDA kernels both compile this.
#pragma once

#ifndef __CUDACC_RTC__  // NVRTC has no headers. cuda/pack_kernel.h stands in for these.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <type_traits>
#endif

namespace flexreduce {

// The type that arithmetic on these element types is done in.
template <class... Types>
using Math = std::conditional_t<((sizeof(Types) == sizeof(double)) || ...), double, float>;

// Scales before it narrows, so that a value too large for `To` survives if its share fits.
template <class To, class From>
inline To scaled(From value, Math<From, To> scale) {
  const Math<From, To> product =
      static_cast<Math<From, To>>(static_cast<Math<From>>(value)) * scale;
  return static_cast<To>(static_cast<Math<To>>(product));
}

}  // namespace flexreduce
