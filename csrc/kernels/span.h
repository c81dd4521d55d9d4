#pragma once

#ifndef __CUDACC_RTC__  // NVRTC has no headers. cuda/pack_kernel.h stands in for this one.
#include <cstdint>
#endif

namespace flexreduce {

// `count` contiguous elements. A null source means zeros. Source and target are either the same
// address or do not overlap.
struct Span {
  const void* source;
  void* target;
  int64_t count;
};

}  // namespace flexreduce
