#include "autograd/forwards.h"

#include <ATen/SequenceNumber.h>

namespace flexreduce {
namespace {

// A forward whose outputs are gone is kept this long, for a loss on its hidden states.
constexpr int64_t kRecentForwards = 64;

struct RunningForward {
  std::shared_ptr<Forward> forward;
  const IdsByTensor* recorded;
  at::CallbackHandle callback;
};

thread_local std::vector<RunningForward> running_forwards;

void note_use(const RunningForward& running, const at::Tensor& tensor) {
  const auto found = running.recorded->find(tensor.unsafeGetTensorImpl());
  if (found == running.recorded->end() || !tensor.requires_grad()) return;
  // A custom Function makes its node before it runs its forward.
  const Forward::Use use{at::sequence_number::peek() - 1, found->second};
  std::vector<Forward::Use>& uses = running.forward->hidden_uses;
  if (uses.empty() || uses.back().node != use.node || uses.back().id != use.id) uses.push_back(use);
}

// Watches operators, not modules, so that it also sees a weight that is used functionally.
std::unique_ptr<at::ObserverContext> note_uses(const at::RecordFunction& call) {
  if (at::GradMode::is_enabled()) return nullptr;
  for (const RunningForward& running : running_forwards) {
    if (!running.recorded || running.forward->enclosing_task != current_task()) continue;
    for (const c10::IValue& input : call.inputs()) {
      if (input.isTensor()) note_use(running, input.toTensor());
      if (!input.isTensorList()) continue;
      for (const c10::IValue& element : input.toListRef()) note_use(running, element.toTensor());
    }
  }
  return nullptr;
}

}  // namespace

Forwards::~Forwards() {
  for (auto& entry : by_start_) entry.second->leaf_outputs.clear();
}

void Forwards::begin(const IdsByTensor* recorded) {
  prune();
  const auto forward = std::make_shared<Forward>();
  forward->thread = at::RecordFunction::currentThreadId();
  forward->first = at::sequence_number::get_and_increment();  // No two forwards start alike.
  forward->serial = next_serial_++;
  forward->enclosing_task = current_task();
  by_start_[{forward->thread, forward->first}] = forward;
  last_found_ = nullptr;
  at::CallbackHandle callback = 0;
  if (recorded) {
    callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(note_uses).needsInputs(true).scopes(
            {at::RecordScope::FUNCTION}));
  }
  running_forwards.push_back({forward, recorded, callback});
}

std::shared_ptr<Forward> Forwards::end() {
  const RunningForward running = std::move(running_forwards.back());
  running_forwards.pop_back();
  if (running.recorded) at::removeCallback(running.callback);
  running.forward->end = at::sequence_number::peek();
  return running.forward;
}

Forward* Forwards::maker_of(const Node& node) {
  if (is_accumulator(node)) return nullptr;
  if (last_found_ && last_found_->made(node)) return last_found_;
  auto entry = by_start_.upper_bound({node.thread_id(), node.sequence_nr()});
  if (entry == by_start_.begin() || !(--entry)->second->made(node)) return nullptr;
  return last_found_ = entry->second.get();
}

std::vector<Forward*> Forwards::in_current_task() {
  std::vector<Forward*> makers;
  for_each_node([&](const Node& node) {
    Forward* maker = maker_of(node);
    if (maker && !std::count(makers.begin(), makers.end(), maker)) makers.push_back(maker);
  });
  return makers;
}

void Forwards::unhook_spent_leaves() {
  for (auto& entry : by_start_) {
    if (entry.second->standing == Forward::kSpent) entry.second->leaf_outputs.clear();
  }
}

void Forwards::prune() {
  if (by_start_.size() < prune_at_ || current_task() != kNoTask) return;
  for (auto entry = by_start_.begin(); entry != by_start_.end();) {
    const bool is_needed =
        entry->second.use_count() > 1 || entry->second->serial + kRecentForwards >= next_serial_;
    entry = is_needed ? std::next(entry) : by_start_.erase(entry);
  }
  prune_at_ = by_start_.size() + by_start_.size() / 4;
}

}  // namespace flexreduce
