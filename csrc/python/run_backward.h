// Wraps the engine's `run_backward`, which is the only code that runs on the thread that called
// backward while an accelerator's nodes, and so our hooks, run on a thread of the engine's own.
#pragma once

#include <pybind11/pybind11.h>

namespace flexreduce {

// Returns a function that calls `run_backward`, and adds two things to it. The reducers have dealt
// with a failure before its exception reaches the caller, and Ctrl-C ends a wait on any thread.
// `main_thread` is the identifier that Python's `threading` gives to the main thread.
pybind11::object wrap_run_backward(pybind11::object run_backward, unsigned long main_thread);

}  // namespace flexreduce
