#include "python/run_backward.h"

#include <optional>

#include "autograd/backward_call.h"
#include "autograd/engine.h"
#include "host/interrupt.h"

namespace flexreduce {

pybind11::object wrap_run_backward(pybind11::object run_backward, unsigned long main_thread) {
  namespace py = pybind11;
  // Unlike `signal`, this module does not spend microseconds on looking for an enum's member.
  const py::module_ signals = py::module_::import("_signal");
  const auto ctrl_c_raises = [get_handler = py::object(signals.attr("getsignal")),
                              raising = py::object(signals.attr("default_int_handler"))] {
    return get_handler(SIGINT).is(raising);
  };

  return py::cpp_function([=](const py::args& arguments, const py::kwargs& keywords) {
    if (current_task() != kNoTask) return run_backward(*arguments, **keywords);
    // A handler of the user's own may mean to finish the step, so it is left to run after backward.
    std::optional<InterruptWatch> watch;
    if (PyThread_get_thread_ident() == main_thread && ctrl_c_raises()) watch.emplace();
    BackwardCall call;
    try {
      return run_backward(*arguments, **keywords);
    } catch (const py::error_already_set&) {
      {
        const py::gil_scoped_release without_gil;
        call.wait_until_released();
      }
      // Python's handler turns the signal that ended a wait into the one KeyboardInterrupt.
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      throw;
    }
  });
}

}  // namespace flexreduce
