#include "autograd/backward_call.h"

#include <condition_variable>
#include <mutex>

#include "autograd/engine.h"

namespace flexreduce {

struct BackwardCall::Holds final : c10::DebugInfoBase, std::enable_shared_from_this<Holds> {
  void add(int change) {
    const std::lock_guard lock(mutex);
    count += change;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  int count = 0;
};

BackwardCall::BackwardCall()
    : holds_(std::make_shared<Holds>()), guard_(own_thread_state_key(), holds_) {}

std::shared_ptr<void> BackwardCall::hold_current() {
  auto* const holds = dynamic_cast<Holds*>(c10::ThreadLocalDebugInfo::get(own_thread_state_key()));
  if (holds == nullptr) return nullptr;
  holds->add(1);
  return {nullptr, [held = holds->shared_from_this()](void*) { held->add(-1); }};
}

void BackwardCall::wait_until_released() {
  std::unique_lock lock(holds_->mutex);
  holds_->changed.wait(lock, [this] { return holds_->count == 0; });
}

}  // namespace flexreduce
