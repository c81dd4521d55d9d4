// Calls into NVIDIA's libraries by name, so that building flexreduce needs no CUDA toolkit.
#pragma once

#include <ATen/DynamicLibrary.h>
#include <c10/util/Exception.h>

#include <string>

namespace flexreduce {

// A function of the driver or of NVRTC. Both return zero for success, and their handles are
// pointers.
template <class... Arguments>
class CudaFunction {
 public:
  CudaFunction(at::DynamicLibrary& library, const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(library.sym(name))) {}

  int status_of(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int status = status_of(arguments...);
    TORCH_CHECK(status == 0, name_, " failed with error ", status);
  }

 private:
  std::string name_;
  int (*function_)(Arguments...);
};

}  // namespace flexreduce
