#pragma once

#include <pybind11/pybind11.h>

namespace flexreduce {

// Adds the submodule `_kernels`, through which tests and benchmarks reach each kernel.
void bind_kernels(pybind11::module_& module);

}  // namespace flexreduce
