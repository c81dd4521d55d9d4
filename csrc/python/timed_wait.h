#pragma once

#include <pybind11/pybind11.h>

#include "autograd/engine.h"
#include "host/collectives_in_flight.h"
#include "timing/step_timer.h"

namespace flexreduce {

// Makes the timers count `Work.wait()` as blocked. That is where Python waits for every collective
// on Gloo, and for the asynchronous ones on NCCL, which count as in flight from then on.
//
// The replacement is a C++ function, as the original is, so that Dynamo does not trace it and a
// Work that is written in Python does not take it for an override.
inline void time_waits_of(const pybind11::type& work) {
  namespace py = pybind11;
  const auto timed = [wait = py::object(work.attr("wait"))](
                         py::handle self, const py::args& arguments, const py::kwargs& keywords) {
    std::optional<StepTimer::Blocked> blocked;
    if (current_task() != kNoTask || StepTimer::is_training_thread()) blocked.emplace();
    const py::object result = wait(self, *arguments, **keywords);
    if (blocked) {
      const auto* const awaited = self.cast<const c10d::Work*>();
      const py::gil_scoped_release without_gil;
      CollectivesInFlight::note_stream_wait(awaited);
    }
    return result;
  };
  work.attr("wait") = py::cpp_function(timed, py::name("wait"), py::is_method(work));
}

}  // namespace flexreduce
