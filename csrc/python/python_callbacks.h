#pragma once

#include "callbacks.h"
#include "python/python_object.h"

namespace flexreduce {

// Forwards to a Python object with the same methods.
class PythonCallbacks final : public Callbacks, PythonObject {
 public:
  using PythonObject::PythonObject;

  void connect_group() override { call("connect_group"); }
  std::optional<std::string> connect_wrapper() override {
    return call<std::optional<std::string>>("connect_wrapper");
  }
  void broadcast_buffers(int source, bool is_in_backward, bool may_have_changed) override {
    call("broadcast_buffers", source, is_in_backward, may_have_changed);
  }
  void wait_for_futures() override { call("wait_for_futures"); }
  std::vector<int> ranks_in_wrapper(const GroupPtr& group) override {
    return call<std::vector<int>>("ranks_in_wrapper", group);
  }

  std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) override {
    return call<std::optional<std::string>>("still_waiting", round, seconds, peer);
  }
  std::string describe_absent_ranks(int64_t round) override {
    return call<std::string>("describe_absent_ranks", round);
  }

  void confirm_parameters() override { call("confirm_parameters"); }
  void note_local_gradients(const char* source, const std::vector<at::Tensor>& sample) override {
    call("note_local_gradients", source, sample);
  }

  void warn_newly_averaged(const std::vector<std::string>& parameters) override {
    call("warn_newly_averaged", parameters);
  }
  void warn_hook_bypassed(const std::string& parameter) override {
    call("warn_hook_bypassed", parameter);
  }
  void warn_unused_parameters() override { call("warn_unused_parameters"); }
  void warn_shared_memory_full() override { call("warn_shared_memory_full"); }
};

}  // namespace flexreduce
