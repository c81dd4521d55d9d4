#include "autograd/forwards.h"

#include <ATen/SequenceNumber.h>

namespace flexreduce {
namespace {

constexpr size_t kForwardsWithHiddenUses = 128;

struct RunningForward {
  Forward* forward;
  int enclosing_task;
  std::shared_ptr<const IdsByTensor> recorded;  // Ctrl-C can keep a forward from ever ending.
  at::CallbackHandle callback;
  std::vector<HiddenUses::Use> uses;
};

thread_local std::vector<RunningForward> running_forwards;

void note_use(RunningForward& running, const at::Tensor& tensor) {
  const auto found = running.recorded->find(tensor.unsafeGetTensorImpl());
  if (found == running.recorded->end() || !tensor.requires_grad()) return;
  // A custom Function makes its node before it runs its forward.
  const HiddenUses::Use use{at::sequence_number::peek() - 1, found->second};
  std::vector<HiddenUses::Use>& uses = running.uses;
  if (uses.empty() || uses.back().newest_node != use.newest_node || uses.back().id != use.id) {
    uses.push_back(use);
  }
}

// Watches operators, not modules, so that it also sees a weight that is used functionally.
std::unique_ptr<at::ObserverContext> note_uses(const at::RecordFunction& call) {
  if (at::GradMode::is_enabled()) return nullptr;
  for (RunningForward& running : running_forwards) {
    if (!running.recorded || running.enclosing_task != current_task()) continue;
    for (const c10::IValue& input : call.inputs()) {
      if (input.isTensor()) note_use(running, input.toTensor());
      if (!input.isTensorList()) continue;
      for (const c10::IValue& element : input.toListRef()) note_use(running, element.toTensor());
    }
  }
  return nullptr;
}

}  // namespace

void Forwards::begin(std::shared_ptr<const IdsByTensor> recorded) {
  std::deque<Forward>& forwards = by_thread_[at::RecordFunction::currentThreadId()];
  // Taking a number means that no two forwards start with the same one.
  forwards.push_back({at::sequence_number::get_and_increment()});
  last_found_ = {};
  at::CallbackHandle callback = 0;
  if (recorded) {
    callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(note_uses).needsInputs(true).scopes(
            {at::RecordScope::FUNCTION}));
  }
  running_forwards.push_back({&forwards.back(), current_task(), recorded, callback, {}});
}

Forward* Forwards::end(ForwardKind kind) {
  RunningForward running = std::move(running_forwards.back());
  running_forwards.pop_back();
  if (running.recorded) at::removeCallback(running.callback);
  Forward& forward = *running.forward;
  forward.count = static_cast<uint32_t>(at::sequence_number::peek() - forward.first);

  const uint64_t thread = at::RecordFunction::currentThreadId();
  const bool synchronises = kind == ForwardKind::kSynchronising;
  if (kind == ForwardKind::kTrainsNothing) forward.sync = Forward::kUnknown;
  const bool is_needless = kind == ForwardKind::kTrainsNothing || forward.count == 1;
  if (!synchronises && is_needless && &forward == &by_thread_[thread].back()) {
    last_found_ = {};
    by_thread_[thread].pop_back();
    if (by_thread_[thread].empty()) by_thread_.erase(thread);
    return nullptr;
  }
  if (!running.uses.empty()) hidden_uses_.push_back({&forward, thread, std::move(running.uses)});
  if (hidden_uses_.size() > kForwardsWithHiddenUses) hidden_uses_.pop_front();
  if (!synchronises) return nullptr;
  forward.sync = Forward::kPending;
  return &forward;
}

Forward* Forwards::maker_of(const Node& node) {
  if (is_accumulator(node)) return nullptr;
  const uint64_t thread = node.thread_id(), number = node.sequence_nr();
  const auto [last_thread, last] = last_found_;
  if (last && last_thread == thread && last->covers(number)) return last;
  const auto forwards = by_thread_.find(thread);
  if (forwards == by_thread_.end()) return nullptr;
  auto found = std::partition_point(forwards->second.begin(), forwards->second.end(),
                                    [number](const Forward& each) { return each.first <= number; });
  if (found == forwards->second.begin() || !(--found)->covers(number)) return nullptr;
  last_found_ = {thread, &*found};
  return &*found;
}

}  // namespace flexreduce
