#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "reducer.h"

namespace flexreduce {

// Forwards to a Python object with the same methods.
class PythonOwner final : public Owner {
 public:
  explicit PythonOwner(pybind11::object owner) : owner_(std::move(owner)) {}

  ~PythonOwner() override {
    const pybind11::gil_scoped_acquire gil;
    owner_ = pybind11::object();
  }

  void connect() override { call<void>("connect"); }

  std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) override {
    return call<std::optional<std::string>>("still_waiting", round, seconds, peer);
  }

  std::string absentees(int64_t round) override { return call<std::string>("absentees", round); }

  void round_closed() override { call<void>("round_closed"); }
  void warn_bypassed(const std::string& parameter) override {
    call<void>("warn_bypassed", parameter);
  }
  void warn_unfinished_backward() override { call<void>("warn_unfinished_backward"); }
  void warn_unused_parameters() override { call<void>("warn_unused_parameters"); }
  void warn_shared_memory_full() override { call<void>("warn_shared_memory_full"); }

  void raise(const Fault& fault) override {
    call<void>("raise_fault", static_cast<char>(fault.kind), fault.what());
    throw fault;
  }

 private:
  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const pybind11::gil_scoped_acquire gil;
    // Entering Python also runs its signal handlers, which is how Ctrl-C ends a wait.
    return owner_.attr(method)(arguments...).template cast<Result>();
  }

  pybind11::object owner_;
};

}  // namespace flexreduce
