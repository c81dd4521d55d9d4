#include "autograd/observer.h"

namespace flexreduce {
namespace {

// Every wrapper in the process, by turn.
class ObserverList {
 public:
  static ObserverList& get() {
    static auto* const list = new ObserverList;
    return *list;
  }

  uint64_t enter(Observer* observer) {
    const std::lock_guard lock(mutex_);
    observers_[next_turn_] = observer;
    return next_turn_++;
  }

  void leave(uint64_t turn) {
    const std::lock_guard lock(mutex_);
    observers_.erase(turn);
  }

  std::vector<std::shared_ptr<Observer>> alive() {
    std::vector<std::shared_ptr<Observer>> observers;
    const std::lock_guard lock(mutex_);
    for (const auto& entry : observers_) {
      if (auto observer = entry.second->weak_from_this().lock()) observers.push_back(observer);
    }
    return observers;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, Observer*> observers_;
  uint64_t next_turn_ = 0;
};

}  // namespace

Observer::Observer() : turn_(ObserverList::get().enter(this)) {}

Observer::~Observer() { ObserverList::get().leave(turn_); }

template <class Call>
auto Observer::as_hook(Call call) {
  return [weak = weak_from_this(), call = std::move(call)] {
    const std::shared_ptr<Observer> self = weak.lock();
    if (!self) return;
    const std::lock_guard lock(self->mutex);  // Each device has its own autograd thread.
    if (!self->is_detached_) call(*self);
  };
}

void Observer::detach() {
  is_detached_ = true;
  for (Tracked& tracked : tracked_) tracked.accumulator.reset();
}

void Observer::track(int id, const at::Tensor& parameter) {
  if (id >= static_cast<int>(tracked_.size())) {
    tracked_.resize(id + 1);
    history_.is_unpredictable.resize(id + 1);
  }
  Tracked& tracked = tracked_[id];
  if (!tracked.parameter.is_same(parameter)) {
    ids_.erase(tracked.parameter.unsafeGetTensorImpl());
    ids_[parameter.unsafeGetTensorImpl()] = id;
    tracked = {parameter, nullptr};
  }
  if (is_detached_ || !parameter.requires_grad() || !parameter.is_leaf()) return;
  // An accumulator runs on the stream that is current when it is made, as it is here under DDP.
  NodePtr node = torch::autograd::impl::grad_accumulator(parameter);
  if (tracked.accumulator && tracked.accumulator->get() == node.get()) return;
  tracked.accumulator = hook_accumulator(std::move(node), id);
}

std::unique_ptr<HookedNode> Observer::hook_accumulator(NodePtr node, int id) {
  const void* before = add_pre_hook(*node, as_hook([id](Observer& self) {
    self.enter_task(nullptr);
    if (self.backward_->first_marked < 0) self.backward_->first_marked = id;
    self.before_mark(id);
  }));
  const void* after = add_post_hook(*node, as_hook([id](Observer& self) {
    self.after_mark(id);
    if (self.backward_ && self.backward_->forecast && self.backward_->forecast->marked(id)) {
      self.settle(id);
    }
  }));
  return std::make_unique<HookedNode>(std::move(node), before, after);
}

void Observer::begin_watching_forward() {
  if (current_task() == kNoTask) {
    is_armed_ = false;
    forwards_.unhook_spent_leaves();
  }
  // The first forward is recorded in case it re-enters. After that, only a model that does pays.
  const bool records = is_sync_enabled_ && (history_.has_reentered || !has_surveyed_);
  forwards_.begin(records ? &ids_ : nullptr);
}

void Observer::end_forward(bool synchronises, const std::vector<at::Tensor>& outputs) {
  const std::shared_ptr<Forward> forward = forwards_.end();
  if (!synchronises) return;
  forward->standing = Forward::kUnspent;
  is_armed_ = true;
  for (const at::Tensor& output : outputs) {
    hook_output(output, forward);
    // An in-place edit of a view drops the view's own node from the graph.
    if (output.is_view() && output._base().grad_fn()) {
      hook_output(at::Tensor(at::TensorBase(output._base())), forward);
    }
  }
}

// With these hooks a rank that used no parameter still takes part.
void Observer::hook_output(const at::Tensor& output, const std::shared_ptr<Forward>& forward) {
  if (!output.requires_grad() || ids_.count(output.unsafeGetTensorImpl())) return;
  if (const auto& node = output.grad_fn()) {
    const auto enter = as_hook([forward](Observer& self) { self.enter_task(forward.get()); });
    add_pre_hook(*node, [enter, forward, weak = weak_from_this()] {
      if (weak.expired() && std::exchange(forward->standing, Forward::kSpent) != Forward::kSpent) {
        TORCH_WARN(
            "flexreduce: a wrapper was deleted between its forward and this backward, so the "
            "gradients are not averaged. Keep a reference to the FlexDDP object");
      }
      enter();
    });
    return;
  }
  NodePtr node = torch::autograd::impl::grad_accumulator(output);
  const void* hook = add_pre_hook(*node, as_hook([weak = std::weak_ptr(forward)](Observer& self) {
    const std::shared_ptr<Forward> maker = weak.lock();
    if (maker && maker->standing == Forward::kUnspent) self.enter_task(maker.get());
  }));
  forward->leaf_outputs.push_back(std::make_unique<HookedNode>(std::move(node), hook, nullptr));
}

void Observer::enter_task(Forward* through) {
  if (!backward_) backward_.emplace();
  std::vector<int>& tasks = backward_->tasks;
  const bool is_new = std::find(tasks.begin(), tasks.end(), current_task()) == tasks.end();
  if (is_new) {
    tasks.push_back(current_task());
    watch_current_task(shared_from_this(), turn_);
  }
  if (!backward_->is_open && (is_new || through)) consider_opening(through);
  if (backward_->is_open && through) through->standing = Forward::kSpent;
}

void Observer::consider_opening(Forward* through) {
  if (!task_accumulates_here()) return;
  if (is_armed_) return open(Opening::kFresh, through);
  Forward::Standing standing = through ? through->standing : Forward::kUnknown;
  if (is_sync_enabled_) {
    for (const Forward* maker : forwards_.in_current_task()) {
      standing = std::max(standing, maker->standing);
    }
  }
  if (!is_sync_enabled_ || standing == Forward::kQuiet) {
    backward_->is_quiet = true;
  } else if (standing == Forward::kUnspent) {
    open(Opening::kEither, through);
  } else if (standing == Forward::kSpent && are_repeats_enabled_) {
    open(Opening::kRepeat, through);
  }
}

// False for autograd.grad, and for a backward whose `inputs` name none of our parameters.
bool Observer::task_accumulates_here() const {
  const auto& selection = *torch::autograd::get_current_graph_task_exec_info();
  if (selection.empty()) return true;
  return std::any_of(tracked_.begin(), tracked_.end(), [&](const Tracked& tracked) {
    if (!tracked.accumulator) return false;
    const auto found = selection.find(const_cast<Node*>(tracked.accumulator->get()));
    return found != selection.end() && found->second.needed_;
  });
}

void Observer::open(Opening opening, Forward* through) {
  RECORD_USER_SCOPE("flexreduce::open");
  open_round(opening);
  backward_->is_open = true;
  const auto forecast =
      std::make_shared<Forecast>(forwards_, ids_, history_, !are_predicted_uses_trusted_);
  has_surveyed_ = true;
  for (Forward* maker : forecast->forwards) {
    if (maker->standing == Forward::kUnspent) maker->standing = Forward::kSpent;
  }
  for (const auto& [node, id] : forecast->accumulators) {
    const auto& hooked = tracked_[id].accumulator;
    if (!hooked || hooked->get() != node) hook_replaced_accumulator(*node, id);
  }

  const HoldReason reason = find_hold_reason(*forecast, through);
  expect(forecast->awaited(), reason);
  if (reason == HoldReason::kInnerBackward) return;
  backward_->forecast = forecast;
  for (size_t at = 0; at < forecast->reentrant_nodes.size(); ++at) {
    add_post_hook(*forecast->reentrant_nodes[at],
                  as_hook([weak = std::weak_ptr(forecast), at](Observer& self) {
                    const std::shared_ptr<Forecast> own = weak.lock();
                    if (!own || own->task != current_task()) return;
                    for (int id : own->finished(at)) self.settle(id);
                  }));
  }
}

// The graph holds an accumulator that the parameter has since replaced, or that is new to us.
void Observer::hook_replaced_accumulator(Node& accumulator, int id) {
  const at::Tensor& parameter = tracked_[id].parameter;
  const at::TensorOptions was = accumulator.input_metadata(0).options();
  if (was.device() != parameter.device() || was.dtype() != parameter.dtype()) {
    refuse_moved(
        id, c10::str(c10::getDtypeNames(was.dtype().toScalarType()).first, " on ", was.device()));
  }
  // If it is running, it has our hooks: one of them brought us here.
  if (&accumulator == torch::autograd::get_current_node().get()) return;
  backward_->replaced_accumulators.push_back(hook_accumulator(accumulator.getptr(), id));
}

Observer::HoldReason Observer::find_hold_reason(const Forecast& forecast,
                                                const Forward* through) const {
  // A graph that no outermost forward made is most likely an inner one, and hides the rest.
  const auto is_outermost = [](const Forward* maker) { return maker->enclosing_task == kNoTask; };
  if (!(through && is_outermost(through)) &&
      std::none_of(forecast.forwards.begin(), forecast.forwards.end(), is_outermost)) {
    return HoldReason::kInnerBackward;
  }
  // The first wrapper also closes first, so its collectives precede the others' on every rank.
  for (const auto& other : ObserverList::get().alive()) {
    if (other->turn_ < turn_ && other->takes_part_in_current_task())
      return HoldReason::kOtherWrapper;
  }
  return forecast.has_new_function ? HoldReason::kNewFunction : HoldReason::kNone;
}

bool Observer::takes_part_in_current_task() {
  const std::lock_guard lock(mutex);
  return !is_detached_ && (is_armed_ || backward_ || !forwards_.in_current_task().empty());
}

bool Observer::is_shared_with_another_wrapper(int id) const {
  for (const auto& other : ObserverList::get().alive()) {
    const std::unique_lock lock(other->mutex, std::try_to_lock);
    if (other.get() == this) continue;
    if (!lock || other->ids_.count(tracked_[id].parameter.unsafeGetTensorImpl())) return true;
  }
  return false;
}

// Returns whether it was the last task that we know to be running.
bool Observer::leave_task(int task) {
  if (!backward_) return false;
  std::vector<int>& tasks = backward_->tasks;
  const auto found = std::find(tasks.begin(), tasks.end(), task);
  if (found == tasks.end()) return false;
  tasks.erase(found);
  return tasks.empty();
}

void Observer::task_succeeded(int task) {
  const std::lock_guard lock(mutex);
  // In a final callback this is the outer task's suspended node, or null in the outermost task. It
  // is also null when another thread ends an inner task, but then we know of the outer one.
  const NodePtr suspended = torch::autograd::get_current_node();
  if (suspended) history_.note_reentry(*suspended);
  if (!leave_task(task)) return;
  if (suspended) {
    const auto is_due = std::make_shared<bool>(true);
    add_post_hook(*suspended, as_hook([is_due](Observer& self) {
      if (std::exchange(*is_due, false)) self.enter_task(nullptr);
    }));
    return;
  }
  const Backward ended = *std::exchange(backward_, std::nullopt);
  if (ended.is_open) {
    is_armed_ = false;
    close_round();
  } else if (!ended.is_quiet && ended.first_marked >= 0 &&
             !is_shared_with_another_wrapper(ended.first_marked)) {
    bypassed(ended.first_marked);
  }
}

void Observer::task_failed(int task) noexcept {
  const std::lock_guard lock(mutex);
  if (leave_task(task) && forget_unfinished_backward()) fail_round();
}

bool Observer::forget_unfinished_backward() {
  if (!backward_ || !backward_->tasks.empty()) return false;
  const bool was_open = backward_->is_open;
  backward_.reset();
  is_armed_ = is_armed_ && !was_open;
  return was_open;
}

}  // namespace flexreduce
