// Machine code for a card cannot run here. A *twin* does on the host what a kernel would do.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace emulator {

struct Launch {
  dim3 grid, block;
  void** arguments;
  cudaStream_t stream;
};

// The twin serves every kernel whose demangled name contains `name_part`.
void add_twin(const std::string& name_part, std::function<void(const Launch&)> twin);

}  // namespace emulator
