#include "autograd/observer.h"

#include "weak_tensor.h"

namespace flexreduce {

template <class Call>
auto Observer::as_hook(Call call) {
  return [weak = weak_from_this(), call = std::move(call)](auto&&... arguments) {
    const std::shared_ptr<Observer> self = weak.lock();
    if (!self || self->is_detached_) return;
    try {
      call(*self, arguments...);
    } catch (...) {
      self->hook_raised(std::current_exception());
      throw;
    }
  };
}

// With these hooks a rank that used no parameter still takes part.
struct Observer::OutputHook final : EagerHook<torch::autograd::FunctionPreHook> {
  OutputHook(Observer& observer, Forward& forward, bool is_on_leaf)
      : observer(observer.weak_from_this()),
        forwards(observer.forwards_),
        forward(forward),
        is_on_leaf(is_on_leaf) {}

  // A leaf outlives its forward, and may be part of any later graph.
  bool is_active() const { return !is_on_leaf || forward.sync == Forward::kPending; }

  variable_list operator()(const variable_list& gradients) override {
    if (const std::shared_ptr<Observer> alive = observer.lock()) {
      if (is_active()) alive->as_hook([this](Observer& self) { run(self); })();
    } else if (std::exchange(forward.sync, Forward::kDone) == Forward::kPending) {
      TORCH_WARN(
          "flexreduce: a wrapper was deleted between its forward and this backward, so the "
          "gradients are not averaged. Keep a reference to the FlexDDP object");
    }
    return gradients;
  }

  void run(Observer& self) {
    self.reached(&forward);
    const std::lock_guard lock(self.mutex_);
    if (self.round_) forward.sync = Forward::kDone;
  }

  const std::weak_ptr<Observer> observer;
  const std::shared_ptr<Forwards> forwards;  // It owns `forward`.
  Forward& forward;
  const bool is_on_leaf;
};

void Observer::detach() {
  const std::lock_guard lock(mutex_);
  is_detached_ = true;
  for (Tracked& tracked : tracked_) tracked.accumulator.reset();
}

void Observer::track(int id, const at::Tensor& parameter) {
  const std::lock_guard lock(mutex_);
  if (id >= static_cast<int>(tracked_.size())) {
    tracked_.resize(id + 1);
    history_.is_unpredictable.resize(id + 1);
  }
  Tracked& tracked = tracked_[id];
  if (!tracked.parameter.is_same(parameter)) {
    untrack(id);
    (*ids_)[parameter.unsafeGetTensorImpl()] = id;
    tracked.parameter = parameter;
  }
  if (is_detached_ || !parameter.requires_grad() || !parameter.is_leaf()) return;
  // An accumulator runs on the stream that is current when it is made, as it is here under DDP.
  NodePtr node = torch::autograd::impl::grad_accumulator(parameter);
  if (parameter.sizes() != at::IntArrayRef(tracked.sizes)) {
    // `parameter.data = ...` keeps an accumulator that is alive, and ours always is.
    expect_shape_of(parameter, *node);
    tracked.sizes.assign(parameter.sizes().begin(), parameter.sizes().end());
  }
  if (tracked.accumulator && tracked.accumulator->get() == node.get()) {
    return tracked.accumulator->move_post_hook_last();
  }
  tracked.accumulator = hook_accumulator(std::move(node), id);
}

void Observer::untrack(int id) {
  const std::lock_guard lock(mutex_);
  ids_->erase(tracked_[id].parameter.unsafeGetTensorImpl());
  tracked_[id] = {};
}

bool Observer::tracks(const at::Tensor& parameter) const {
  const std::lock_guard lock(mutex_);
  return ids_->count(parameter.unsafeGetTensorImpl()) > 0;
}

std::unique_ptr<HookedNode> Observer::hook_accumulator(NodePtr node, int id) {
  const void* before = add_pre_hook(*node, as_hook([id](Observer& self, variable_list& taken) {
    // Only a task's first accumulation can open a round, so later ones skip the coordinator.
    if (self.last_accumulating_task_ != current_task()) {
      self.reached(nullptr);
      self.last_accumulating_task_ = current_task();
    }
    if (taken[0].unsafeGetTensorImpl()->is_python_dispatch()) {
      taken[0] = self.adapt_subclass(id, taken[0]);
    }
    if (!self.has_taken_all_parts(id, taken[0])) self.before_accumulating(id);
  }));
  const void* after = add_post_hook(
      *node, as_hook([id](Observer& self, const variable_list& taken, variable_list&) {
        if (self.has_taken_all_parts(id, taken[0])) return;
        if (const at::Tensor narrow = self.take_narrow_gradient(id); narrow.defined()) {
          self.add_narrow(id, narrow);
        }
        self.after_accumulating(id);
        if (self.note_accumulated(id)) self.mark_ready(id);
      }));
  return std::make_unique<HookedNode>(std::move(node), before, after);
}

// Returns whether the accumulation was awaited.
bool Observer::note_accumulated(int id) {
  const std::lock_guard lock(mutex_);
  if (!round_) return false;
  if (round_->forecast) return round_->forecast->note_accumulated(id);
  std::vector<int>& counts = round_->inner_accumulations;
  counts.resize(tracked_.size());
  return ++counts[id] <=
         (id < static_cast<int>(round_->awaited_counts.size()) ? round_->awaited_counts[id] : 0);
}

void Observer::set_armed(bool is_armed) {
  const std::lock_guard lock(mutex_);
  armed_for_.reset();
  if (!is_armed) return;
  armed_for_ = current_task() == kNoTask ? RoundKind::kBackward : RoundKind::kEitherBackward;
}

bool Observer::is_armed() const {
  const std::lock_guard lock(mutex_);
  return armed_for_.has_value();
}

void Observer::begin_observing_forward() {
  const std::lock_guard lock(mutex_);
  if (current_task() == kNoTask) {
    armed_for_.reset();
    unhook_unneeded_leaves();
  }
  // Watching operators slows the forward, so it is done only until the first round, and for models
  // that have run a reentrant backward.
  const bool records = is_sync_enabled_ && (history_.has_reentered || !history_.has_seen_graph);
  forwards_->begin(records ? ids_ : nullptr);
}

void Observer::end_observing_forward(ForwardKind kind, const std::vector<at::Tensor>& outputs) {
  const std::lock_guard lock(mutex_);
  Forward* const forward = forwards_->end(kind);
  if (!forward) return;
  set_armed(true);
  for (const at::Tensor& output : outputs) {
    hook_output(output, *forward);
    // An in-place edit of a view drops the view's own node from the graph.
    if (output.is_view() && output._base().grad_fn()) {
      hook_output(at::Tensor(at::TensorBase(output._base())), *forward);
    }
  }
}

void Observer::hook_output(const at::Tensor& output, Forward& forward) {
  if (!output.requires_grad() || ids_->count(output.unsafeGetTensorImpl())) return;
  const bool is_leaf = !output.grad_fn();
  NodePtr node = is_leaf ? torch::autograd::impl::grad_accumulator(output) : output.grad_fn();
  node->add_pre_hook(std::make_unique<OutputHook>(*this, forward, is_leaf));
  if (!is_leaf) return;
  LeafOutput& leaf = leaf_outputs_[node.get()];  // This replaces an earlier forward's hook.
  const void* hook = node->pre_hooks().back().get();
  leaf = {output, &forward, std::make_unique<HookedNode>(std::move(node), hook, nullptr)};
}

// Looking only when their number has doubled keeps the cost of a forward constant.
void Observer::unhook_unneeded_leaves() {
  if (leaf_outputs_.size() <= 2 * leaf_outputs_kept_) return;
  for (auto& [node, leaf] : std::exchange(leaf_outputs_, {})) {
    // The hook keeps its tensor alive, so only letting go of it shows whether anyone else has it.
    const WeakTensor weak(leaf.tensor.getIntrusivePtr());
    Forward& forward = *leaf.forward;
    leaf = {};
    const at::Tensor alive(weak.lock());
    if (alive.defined() && forward.sync == Forward::kPending) hook_output(alive, forward);
  }
  leaf_outputs_kept_ = leaf_outputs_.size();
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

Involvement Observer::involvement_at_hook(const Forward* output_of) {
  const std::lock_guard lock(mutex_);
  if (round_ || !task_accumulates_here()) return {};
  return involvement(output_of ? output_of->sync : Forward::kUnknown);
}

Involvement Observer::involvement_in_graph() {
  const std::lock_guard lock(mutex_);
  if (is_detached_ || round_ || !task_accumulates_here()) return {};
  bool is_in_graph = false;
  Forward::Sync through_output = Forward::kUnknown;
  for_each_node([&](Node& node) {
    for (const auto& any_hook : node.pre_hooks()) {
      const auto* hook = dynamic_cast<const OutputHook*>(any_hook.get());
      if (!hook || hook->forwards != forwards_ || !hook->is_active()) continue;
      is_in_graph = true;
      through_output = std::max(through_output, hook->forward.sync);
    }
    // A custom Function may be a reentrant checkpoint, which hides its parameters.
    is_in_graph = is_in_graph || ids_->count(leaf_of(node)) ||
                  (is_custom_function(node) && forwards_->maker_of(node));
  });
  return is_in_graph ? involvement(through_output) : Involvement{};
}

BypassingGraph Observer::read_bypassing_graph() const {
  const std::lock_guard lock(mutex_);
  BypassingGraph graph{{}, false};
  for_each_node([&](const Node& node) {
    graph.has_layer_on_data = graph.has_layer_on_data || is_layer_on_data(node);
    const c10::TensorImpl* const leaf = leaf_of(node);
    if (leaf && ids_->count(leaf)) graph.ids.push_back(ids_->at(leaf));
  });
  return graph;
}

Involvement Observer::involvement(Forward::Sync through_output) {
  if (armed_for_) return {armed_for_};
  if (!is_sync_enabled_) return {std::nullopt, true};
  Forward::Sync sync = through_output;
  for_each_node([&](const Node& node) {
    if (const Forward* maker = forwards_->maker_of(node)) sync = std::max(sync, maker->sync);
  });
  if (sync == Forward::kPending) return {RoundKind::kEitherBackward};
  if (sync == Forward::kDone) return {RoundKind::kRepeat};
  return {std::nullopt, sync == Forward::kNoSync};
}

std::shared_ptr<Forecast> Observer::follow_task(bool trusts_hidden_uses) {
  round_.emplace();
  const auto forecast = std::make_shared<Forecast>(*forwards_, *ids_, history_, trusts_hidden_uses);
  for (Forward* maker : forecast->forwards) {
    if (maker->sync == Forward::kPending) maker->sync = Forward::kDone;
  }
  for (const auto& [node, id] : forecast->accumulators) {
    const auto& hooked = tracked_[id].accumulator;
    if (!hooked || hooked->get() != node) hook_replaced_accumulator(*node, id);
  }
  return forecast;
}

std::optional<std::vector<int>> Observer::follow_inner_task(bool may_predict) {
  const std::lock_guard lock(mutex_);
  follow_task(true);
  if (!may_predict) return std::nullopt;
  round_->awaited_counts = history_.inner_accumulations;
  std::vector<int> ids;
  for (size_t id = 0; id < round_->awaited_counts.size(); ++id) {
    ids.insert(ids.end(), round_->awaited_counts[id], static_cast<int>(id));
  }
  return ids;
}

Observer::Expected Observer::follow_outermost_task(bool trusts_hidden_uses,
                                                   c10::function_ref<bool(int)> may_split) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Forecast> forecast = follow_task(trusts_hidden_uses);
  round_->forecast = forecast;
  for (size_t at = 0; at < forecast->reentrant_nodes.size(); ++at) {
    Node& node = *forecast->reentrant_nodes[at];
    // Without the hook, the node's buckets merely wait for the close.
    if (may_be_running_post_hooks(node)) continue;
    add_post_hook(node, as_hook([weak = std::weak_ptr(forecast), at](
                                    Observer& self, const variable_list&, variable_list&) {
                    std::unique_lock lock(self.mutex_);
                    const std::shared_ptr<Forecast> own = weak.lock();
                    if (!own || own->task != current_task()) return;
                    const std::vector<int> ready = own->finished(at);
                    lock.unlock();
                    for (int id : ready) self.mark_ready(id);
                  }));
  }
  std::vector<TableUses> tables;
  // With grad mode on, `.grad` has to keep the graph that autograd's own sum would give it.
  if (!at::GradMode::is_enabled()) {
    tables = find_table_uses(forecast->lookups, *ids_, [&](int id) {
      return forecast->has_accumulator(id) && may_split(id);
    });
  }
  for (const TableUses& table : tables) {
    forecast->split(table);
    for (Node* node : table.lookups) hook_table_use(*node, table, TablePart::kLookup);
    for (Node* node : table.others) hook_table_use(*node, table, TablePart::kDense);
  }
  return {forecast->awaited(), forecast->has_new_function, forecast->has_user_hook,
          std::move(tables)};
}

void Observer::hook_casts() {
  // With grad mode on, `.grad` has to keep the graph that autograd's own cast would give it.
  if (at::GradMode::is_enabled()) return;
  const std::lock_guard lock(mutex_);
  for (const Cast& cast : find_casts(*ids_)) {
    const auto& hooked = tracked_[cast.id].accumulator;
    if (!hooked || hooked->get() != cast.accumulator) continue;
    const auto take = [task = current_task(), cast, hooks = cast.node->pre_hooks().size() + 1](
                          Observer& self, variable_list& gradients) {
      // Any later hook has to see the gradient.
      if (task != current_task() || cast.node->pre_hooks().size() != hooks ||
          !cast.node->post_hooks().empty() || has_other_hooks(*cast.accumulator) ||
          !gradients[0].defined() || !self.can_add_narrow(cast.id, gradients[0])) {
        return;
      }
      const std::lock_guard lock(self.mutex_);
      self.narrow_gradients_[{task, cast.id}] = std::move(gradients[0]);
    };
    add_pre_hook(*cast.node, as_hook(take));
  }
}

at::Tensor Observer::take_narrow_gradient(int id) {
  const std::lock_guard lock(mutex_);
  auto entry = narrow_gradients_.extract({current_task(), id});
  return entry ? std::move(entry.mapped()) : at::Tensor();
}

void Observer::hook_table_use(Node& node, const TableUses& table, TablePart part) {
  const int task = current_task(), id = table.id;
  const Node* const accumulator = table.accumulator;
  const auto take = [=, &node, &hooked = *table.accumulator, hooks = node.post_hooks().size() + 1](
                        Observer& self, at::Tensor& gradient) {
    // A hook that was added since backward began has yet to see the gradient.
    if (node.post_hooks().size() != hooks || has_other_hooks(hooked) || !gradient.defined() ||
        !self.add_to_table(id, gradient, part)) {
      return;
    }
    gradient.reset();
    const std::lock_guard lock(self.mutex_);
    if (self.round_) self.round_->split_tables.insert(id);
    self.split_task_ = task;
  };
  // The graph may have been retained, and a later backward must pass these hooks by.
  if (is_cast(node) && node.post_hooks().empty() &&
      &node != torch::autograd::get_current_node().get()) {
    add_pre_hook(node, as_hook([=, &node, hooks = node.pre_hooks().size() + 1](
                                   Observer& self, variable_list& taken) {
                   const bool is_last_hook =
                       task == current_task() && node.pre_hooks().size() == hooks;
                   if (is_last_hook && taken[0].defined() && self.can_add_narrow(id, taken[0]))
                     take(self, taken[0]);
                 }));
  }
  add_post_hook(node,
                as_hook([=, &node](Observer& self, const variable_list&, variable_list& given) {
                  if (task != current_task()) return;
                  for (size_t at = 0; at < given.size(); ++at) {
                    if (node.next_edge(at).function.get() == accumulator) take(self, given[at]);
                  }
                  if (part == TablePart::kDense) self.mark_ready(id);
                }));
}

// For a running accumulator, which then has nothing to do.
bool Observer::has_taken_all_parts(int id, const at::Tensor& remainder) {
  if (split_task_ != current_task()) return false;
  const std::lock_guard lock(mutex_);
  if (!round_ || !round_->split_tables.count(id)) return false;
  if (has_other_hooks(*torch::autograd::get_current_node())) refuse_late_hook(id);
  return !remainder.defined();
}

// The graph holds an accumulator that the parameter has since replaced, or that is new to us.
void Observer::hook_replaced_accumulator(Node& accumulator, int id) {
  const at::Tensor& parameter = tracked_[id].parameter;
  const at::TensorOptions was = accumulator.input_metadata(0).options();
  if (was.device() != parameter.device() || was.dtype() != parameter.dtype()) {
    refuse_moved(
        id, c10::str(c10::getDtypeNames(was.dtype().toScalarType()).first, " on ", was.device()));
  }
  // The engine may be looping over a running node's hooks, and it is too late for new ones.
  if (&accumulator == torch::autograd::get_current_node().get()) return;
  round_->replaced_accumulators.push_back(hook_accumulator(accumulator.getptr(), id));
}

void Observer::stop_following() {
  const std::lock_guard lock(mutex_);
  if (round_) {
    const std::vector<int>& counts = round_->inner_accumulations;
    history_.are_inner_accumulations_steady =
        !round_->forecast && history_.inner_accumulations == counts;
    history_.inner_accumulations = counts;
  }
  round_.reset();
  armed_for_.reset();
  last_accumulating_task_ = kNoTask;
}

bool Observer::take_inner_steadiness() {
  const std::lock_guard lock(mutex_);
  return std::exchange(history_.are_inner_accumulations_steady, false);
}

void Observer::note_reentry(const Node& node) {
  const std::lock_guard lock(mutex_);
  history_.note_reentry(node);
}

}  // namespace flexreduce
