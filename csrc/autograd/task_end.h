#pragma once

#include <cstdint>
#include <memory>

namespace flexreduce {

class TaskWatcher {
 public:
  virtual ~TaskWatcher() = default;

  virtual void task_succeeded(int task) = 0;
  // Called by the last thread to let go of the task, which need not be the one that started it.
  virtual void task_failed(int task) noexcept = 0;
};

// Tells the watcher when the current task ends. A task's watchers hear by ascending `turn`, so that
// wrappers close in the same order on every rank, whichever of them its graph reached first.
void watch_current_task(std::shared_ptr<TaskWatcher> watcher, uint64_t turn);

}  // namespace flexreduce
