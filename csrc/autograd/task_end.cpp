#include "autograd/task_end.h"

#include <torch/csrc/autograd/engine.h>

#include <map>
#include <mutex>

#include "autograd/backward_call.h"
#include "autograd/engine.h"

namespace flexreduce {
namespace {

// Owned by the task's final callback, which the engine destroys without calling if the task fails.
struct TaskEnd {
  explicit TaskEnd(int task) : task(task) {}
  TaskEnd(const TaskEnd&) = delete;

  ~TaskEnd() {
    for (const auto& entry : take_watchers()) entry.second->task_failed(task);
  }

  void run() {
    std::exception_ptr first_error;
    for (const auto& entry : take_watchers()) {
      try {
        entry.second->task_succeeded(task);
      } catch (...) {  // The other wrappers' peers are still waiting for them.
        if (!first_error) first_error = std::current_exception();
      }
    }
    if (first_error) std::rethrow_exception(first_error);
  }

  std::map<uint64_t, std::shared_ptr<TaskWatcher>> take_watchers() {
    const std::lock_guard lock(mutex);
    watched.erase(task);
    return std::exchange(watchers, {});
  }

  static inline std::mutex mutex;
  static inline std::map<int, TaskEnd*> watched;

  const int task;
  // A failed task may be destroyed on another thread, and its caller must not go on before that.
  const std::shared_ptr<void> hold = BackwardCall::hold_current();
  std::map<uint64_t, std::shared_ptr<TaskWatcher>> watchers;
};

}  // namespace

void watch_current_task(std::shared_ptr<TaskWatcher> watcher, uint64_t turn) {
  std::shared_ptr<TaskEnd> created;
  {
    const std::lock_guard lock(TaskEnd::mutex);
    TaskEnd*& end = TaskEnd::watched[current_task()];
    if (end == nullptr) {
      created = std::make_shared<TaskEnd>(current_task());
      end = created.get();
    }
    end->watchers[turn] = std::move(watcher);
  }
  if (!created) return;
  torch::autograd::Engine::get_default_engine().queue_callback([created] { created->run(); });
}

}  // namespace flexreduce
