#pragma once

#include <torch/csrc/utils/pybind.h>

namespace flexreduce {

// Takes the GIL, and keeps Dynamo from compiling what is called meanwhile. It would do that to
// every Python function that runs inside a compiled one, as a backward may.
class GilWithoutDynamo {
 public:
  GilWithoutDynamo() : dynamos_callback_(set_eval_frame()(pybind11::none())) {}
  GilWithoutDynamo(const GilWithoutDynamo&) = delete;
  ~GilWithoutDynamo() { set_eval_frame()(dynamos_callback_); }

 private:
  static pybind11::handle set_eval_frame() {
    static pybind11::handle function;  // The GIL guards it.
    if (!function) {
      const pybind11::object dynamo = pybind11::module_::import("torch._C").attr("_dynamo");
      function = pybind11::object(dynamo.attr("eval_frame").attr("set_eval_frame")).release();
    }
    return function;
  }

  const pybind11::gil_scoped_acquire gil_;
  const pybind11::object dynamos_callback_;
};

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
    const GilWithoutDynamo gil;
    // Entering Python also runs its signal handlers, which is how Ctrl-C ends a wait.
    return object.attr(method)(arguments...).template cast<Result>();
  }

  pybind11::object object;  // It needs the GIL.
};

}  // namespace flexreduce
