#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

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
  void broadcast_buffers(int source, bool is_in_backward, bool may_have_changed) override {
    call<void>("broadcast_buffers", source, is_in_backward, may_have_changed);
  }
  void wait_for_futures() override { call<void>("wait_for_futures"); }
  std::vector<int> ranks_in_wrapper(const GroupPtr& group) override {
    return call<std::vector<int>>("ranks_in_wrapper", group);
  }

  std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) override {
    return call<std::optional<std::string>>("still_waiting", round, seconds, peer);
  }
  std::string describe_absent_ranks(int64_t round) override {
    return call<std::string>("describe_absent_ranks", round);
  }

  void confirm_parameters() override { call<void>("confirm_parameters"); }
  void note_local_gradients(const char* source, const std::vector<at::Tensor>& sample) override {
    call<void>("note_local_gradients", source, sample);
  }

  void warn_newly_averaged(const std::vector<std::string>& parameters) override {
    call<void>("warn_newly_averaged", parameters);
  }
  void warn_hook_bypassed(const std::string& parameter) override {
    call<void>("warn_hook_bypassed", parameter);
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
