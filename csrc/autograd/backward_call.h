#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

namespace flexreduce {

// One outermost call of backward, for as long as this object lives on the calling thread. The
// engine copies that thread's state to its own threads, so the call's tasks can find it there.
class BackwardCall {
 public:
  BackwardCall();

  // Makes the current task's call, if it has one, wait until the result is destroyed.
  static std::shared_ptr<void> hold_current();
  void wait_until_released();

 private:
  struct Holds;

  const std::shared_ptr<Holds> holds_;
  const c10::DebugInfoGuard guard_;
};

}  // namespace flexreduce
