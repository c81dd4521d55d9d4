#pragma once

#include <torch/csrc/utils/pybind.h>

namespace flexreduce {

// A Python object that may be called and destroyed on any thread, with or without the GIL.
class PythonObject {
 public:
  explicit PythonObject(pybind11::object object) : object(std::move(object)) {}

  ~PythonObject() {
    const pybind11::gil_scoped_acquire gil;
    object = pybind11::object();
  }

  template <class Result = void, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    const pybind11::gil_scoped_acquire gil;
    // Entering Python also runs its signal handlers, which is how Ctrl-C ends a wait.
    return object.attr(method)(arguments...).template cast<Result>();
  }

  pybind11::object object;  // It needs the GIL.
};

}  // namespace flexreduce
