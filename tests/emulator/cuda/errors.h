#pragma once

#include <cuda_runtime_api.h>

namespace emulator {

// What cudaGetLastError returns.
inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t remember(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
  return status;
}

}  // namespace emulator
