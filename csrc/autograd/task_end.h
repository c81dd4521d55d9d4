#pragma once

#include <cstdint>
#include <memory>

namespace flexreduce {

class TaskWatcher {
 public:
  virtual ~TaskWatcher() = default;

  virtual void task_succeeded(int task) = 0;
  // Called while the exception is on its way to the user, and before their `except` runs.
  virtual void task_failed(int task) noexcept = 0;
};

// Tells the watcher when the current task ends. A task's watchers hear by ascending `turn`, so that
// wrappers close in the same order on every rank, whichever of them its graph reached first.
void watch_current_task(std::shared_ptr<TaskWatcher> watcher, uint64_t turn);

}  // namespace flexreduce
