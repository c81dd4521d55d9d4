// Wraps the engine's `run_backward`, which is the only code that runs on the thread that called
// backward while an accelerator's nodes, and so our hooks, run on a thread of the engine's own.
#pragma once

#include <pybind11/pybind11.h>

namespace flexreduce {

// Returns a function that calls `run_backward`, and adds three things to it. The coordinator knows
// which calls are inside others, rounds have ended before an exception reaches the caller, and
// Ctrl-C ends a wait on any thread. `main_thread` is the main thread's `ident` in `threading`.
pybind11::object wrap_run_backward(pybind11::object run_backward, unsigned long main_thread);

}  // namespace flexreduce
