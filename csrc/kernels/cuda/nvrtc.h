// Compiles the pack kernel with NVRTC, which every CUDA build of torch brings with it.
#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

namespace flexreduce {

struct CompiledKernel {
  std::string image;  // Machine code, or PTX for the driver to finish.
  std::string name;   // Mangled.
};

// The architectures that NVRTC makes machine code for, in rising order, with 9.0 as 90.
std::vector<int> nvrtc_architectures();

// Needs no GPU. An architecture that NVRTC does not know gets PTX for the last one before it.
CompiledKernel compile_pack_kernel(int architecture, c10::ScalarType from, c10::ScalarType to);

}  // namespace flexreduce
