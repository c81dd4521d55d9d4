#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "callbacks.h"

namespace flexreduce {

// Forwards to a Python object with the same methods.
class PythonCallbacks final : public Callbacks {
 public:
  explicit PythonCallbacks(pybind11::object target) : target_(std::move(target)) {}

  ~PythonCallbacks() override {
    const pybind11::gil_scoped_acquire gil;
    target_ = pybind11::object();
  }

  void connect_group() override { call<void>("connect_group"); }
  std::optional<std::string> connect_wrapper() override {
    return call<std::optional<std::string>>("connect_wrapper");
  }
  void broadcast_buffers(int source, bool is_in_backward) override {
    call<void>("broadcast_buffers", source, is_in_backward);
  }
  void wait_for_futures() override { call<void>("wait_for_futures"); }

  std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) override {
    return call<std::optional<std::string>>("still_waiting", round, seconds, peer);
  }
  std::string describe_absent_ranks(int64_t round) override {
    return call<std::string>("describe_absent_ranks", round);
  }

  void warn_bypassed(const std::string& parameter) override {
    call<void>("warn_bypassed", parameter);
  }
  void warn_unused_parameters() override { call<void>("warn_unused_parameters"); }
  void warn_shared_memory_full() override { call<void>("warn_shared_memory_full"); }

 private:
  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const pybind11::gil_scoped_acquire gil;
    // Entering Python also runs its signal handlers, which is how Ctrl-C ends a wait.
    return target_.attr(method)(arguments...).template cast<Result>();
  }

  pybind11::object target_;
};

}  // namespace flexreduce
