#include "coordinator/wrapper.h"

#include "coordinator/backward.h"

namespace flexreduce {
namespace {

struct WrapperList {
  // It is never destroyed, since autograd's threads may outlive the statics.
  static WrapperList& get() {
    static auto* const list = new WrapperList;
    return *list;
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<Wrapper>> wrappers;
  std::atomic<uint64_t> next_serial = 0;
};

}  // namespace

Wrapper::Wrapper(Setup setup, std::shared_ptr<Connection> shared, std::unique_ptr<Callbacks> own)
    : serial(WrapperList::get().next_serial++),
      world_size(setup.world_size),
      origin(setup.origin),
      connection(std::move(shared)),
      callbacks(std::move(own)),
      reducer(setup.parameters, setup.slotted, std::move(setup.group), setup.home, *connection,
              std::move(setup.options), *callbacks) {}

std::shared_ptr<Wrapper> Wrapper::make(Setup setup, std::shared_ptr<Connection> connection,
                                       std::unique_ptr<Callbacks> callbacks) {
  const std::shared_ptr<Wrapper> wrapper(
      new Wrapper(std::move(setup), std::move(connection), std::move(callbacks)));
  wrapper->track_parameters();
  WrapperList& list = WrapperList::get();
  const std::lock_guard lock(list.mutex);
  const auto is_gone = [](const std::weak_ptr<Wrapper>& each) { return each.expired(); };
  list.wrappers.erase(std::remove_if(list.wrappers.begin(), list.wrappers.end(), is_gone),
                      list.wrappers.end());
  list.wrappers.push_back(wrapper);
  return wrapper;
}

Wrapper::~Wrapper() {
  // This thread may hold the GIL, so it must not wait. The news only spares peers their timeout.
  const std::unique_lock lock(connection->mutex, std::try_to_lock);
  if (lock && reducer.number() > 0) connection->announce_dropped(reducer.number());
}

Wrappers Wrapper::all() {
  WrapperList& list = WrapperList::get();
  std::unique_lock lock(list.mutex);
  const std::vector<std::weak_ptr<Wrapper>> listed = list.wrappers;
  lock.unlock();  // A wrapper that dies below takes the GIL.
  Wrappers alive;
  for (const std::weak_ptr<Wrapper>& weak : listed) {
    std::shared_ptr<Wrapper> wrapper = weak.lock();
    if (wrapper && !wrapper->is_detached()) alive.push_back(std::move(wrapper));
  }
  return alive;
}

Wrappers Wrapper::all_on_group() const {
  Wrappers found = all();
  const auto is_elsewhere = [this](const auto& other) { return other->connection != connection; };
  found.erase(std::remove_if(found.begin(), found.end(), is_elsewhere), found.end());
  return found;
}

bool Wrapper::has_other_wrappers() const {
  const Wrappers others = all_on_group();
  return std::any_of(others.begin(), others.end(), [this](const auto& other) {
    // An unused copy of this wrapper, as for an average of its weights, is not worth a turn a step.
    return other.get() != this && (other->reducer.number() > 0 || other->origin != origin);
  });
}

void Wrapper::finish_connecting() {
  reducer.communicate([&] {
    connection->has_several_wrappers = connection->channel().greatest(has_other_wrappers());
  });
  reducer.take_number();
}

void Wrapper::update_parameters(const NamedTensors& parameters) {
  reducer.registry().update(parameters);
  track_parameters();
}

void Wrapper::track_parameters() {
  Registry& registry = reducer.registry();
  int id = 0;
  for (const Parameter& parameter : registry.all()) {
    registry.prefetch(id);  // An id is nearly always the index.
    track(id++, parameter.tensor);
  }
}

// A parameter that has left the module is still averaged for as long as a graph or the user has it.
void Wrapper::free_removed_parameters() {
  for (int id : reducer.registry().removed_ids()) {
    Parameter& parameter = reducer.registry().all()[id];
    if (parameter.presence != Parameter::kRemoved) continue;
    untrack(id);
    parameter.free_unless_used();
  }
}

void Wrapper::begin_forward() {
  if (join_rules_) connection->announce_progress();
  if (at::GradMode::is_enabled()) reducer.reserve_buckets();
  begin_recording_forward();
}

void Wrapper::prepare_for_backward(bool is_capturing) {
  if (current_task() == kNoTask && !reducer.round()) {
    connection->note_training_thread();
    free_removed_parameters();
  }
  track_parameters();
  reducer.prepare_for_backward(is_capturing);
}

void Wrapper::broadcast_buffers(int source) {
  are_buffers_due_ = false;
  callbacks->broadcast_buffers(source, current_task() != kNoTask);
}

void Wrapper::set_join_rules(std::optional<JoinRules> rules) {
  join_rules_ = rules;
  joined_ranks_ = {};
  shared_means_.clear();
}

void Wrapper::open_round(RoundKind kind, HoldReason reason) {
  if (kind == RoundKind::kRepeat && joined_ranks_.any() && join_rules_->has_other_joinables) {
    const Ranks& ranks = connection->ranks;
    throw Fault(Fault::kRefused,
                ranks.my_name() + " ran a second backward through one forward, which " +
                    ranks.name_of(joined_ranks_.first()) +
                    " cannot follow: it has joined, and the Join has a joinable that is not a "
                    "FlexDDP. Run a forward for each backward, or add the losses");
  }
  reducer.open_round(kind);
  hold_reason_ = reason;
  set_armed(false);
}

void Wrapper::open_round_in_backward(RoundKind kind, bool is_outermost_task) {
  RECORD_USER_SCOPE("flexreduce::open");
  open_round(kind, is_outermost_task ? HoldReason::kNone : HoldReason::kInnerBackward);
  if (!is_outermost_task) return follow_inner_task();
  const Expected expected = follow_outermost_task(reducer.transport().abilities().allows_repair);
  reducer.expect(expected.ids);
  if (expected.has_new_function) hold_reason_ = HoldReason::kNewFunction;
}

void Wrapper::start_round_at_open(const Bits& joined_ranks) {
  start_round(joined_ranks, hold_reason_);
}

void Wrapper::start_round_at_close(const Bits& joined_ranks) {
  start_round(joined_ranks,
              allows_launching(hold_reason_) ? HoldReason::kOtherWrapper : hold_reason_);
}

void Wrapper::start_round(const Bits& joined_ranks, HoldReason reason) {
  int divisor = connection->ranks.size(), active_ranks = divisor;
  joined_ranks.for_each([&](int) { --active_ranks; });
  if (join_rules_) {
    joined_ranks_ = joined_ranks;
    if (join_rules_->divides_by_active_ranks) divisor = active_ranks;
  }
  // A comm hook divides by the size of the group, whatever the divisor.
  const bool has_comm_hook = !reducer.transport().abilities().allows_repair;
  undo_shared_means(has_comm_hook ? connection->ranks.size() : divisor, active_ranks);
  reducer.start_round(divisor, reason);
}

void Wrapper::note_shared_means() {
  shared_means_.clear();
  if (!joined_ranks_.any()) return;
  for (const auto& other : all_on_group()) {
    if (other.get() == this) continue;
    for (Parameter& parameter : reducer.registry().all()) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined() || !other->tracks(parameter.tensor)) continue;
      shared_means_.emplace_back(gradient.getIntrusivePtr(), gradient._version());
    }
  }
}

// A parameter in two wrappers is averaged twice. That changes nothing, unless ranks that have
// joined bring zeros to the second round. So a mean that nothing has touched is scaled up first.
void Wrapper::undo_shared_means(int divisor, int active_ranks) {
  if (divisor == active_ranks || reducer.round()->kind() == RoundKind::kJoined) return;
  std::set<std::pair<const c10::TensorImpl*, int64_t>> means;
  for (const auto& other : all_on_group()) {
    if (other.get() == this) continue;
    for (const auto& [mean, version] : other->shared_means_) {
      means.emplace(mean._unsafe_get_target(), version);
    }
  }
  if (means.empty()) return;
  const at::NoGradGuard no_grad;
  for (Parameter& parameter : reducer.registry().all()) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined() && means.count({gradient.unsafeGetTensorImpl(), gradient._version()})) {
      gradient.mul_(static_cast<double>(divisor) / active_ranks);
    }
  }
}

void Wrapper::close_round(const std::optional<Fault>& failure) {
  Summary mine;
  mine.set_if(Summary::kKeepBuffers,
              !wants_buffers_ && reducer.round()->kind() != RoundKind::kJoined);
  mine.set_if(Summary::kHasOtherWrappers, has_other_wrappers());
  const Summary merged = reducer.close_round(mine.flags, failure);
  note_shared_means();
  are_buffers_due_ = !merged.has(Summary::kKeepBuffers);
  connection->has_several_wrappers = merged.has(Summary::kHasOtherWrappers);
  connection->allows_turns_in_backward = reducer.schedule().can_order_communication();
}

void Wrapper::after_round() {
  if (std::exchange(has_futures_, false)) callbacks->wait_for_futures();
  reducer.warn_after_round();
}

void Wrapper::warn_bypassed(int id) {
  const Parameter& parameter = reducer.registry().all()[id];
  if (!should_warn_of_bypass_ || connection->ranks.size() == 1) return;
  for (const auto& other : all()) {
    if (other.get() != this && other->tracks(parameter.tensor)) return;
  }
  should_warn_of_bypass_ = false;
  callbacks->warn_bypassed(parameter.name);
}

void Wrapper::reached(const Forward* output_of, std::optional<int> id) {
  Backward::current()->on_hook(std::static_pointer_cast<Wrapper>(shared_from_this()), output_of,
                               id);
}

void Wrapper::before_accumulating(int id) {
  const std::lock_guard lock(connection->mutex);  // Each device has its own autograd thread.
  reducer.before_accumulating(id);
}

void Wrapper::after_accumulating(int id) {
  const std::lock_guard lock(connection->mutex);
  reducer.after_accumulating(id);
}

void Wrapper::mark_ready(int id) {
  const std::lock_guard lock(connection->mutex);
  reducer.mark_ready(id);
}

void Wrapper::hook_raised(const std::exception_ptr& error) {
  Backward::current()->note_error(error);
}

void Wrapper::refuse_moved(int id, const std::string& was) {
  throw Fault(Fault::kRefused,
              c10::str("parameter '", reducer.registry().all()[id].name, "' was ", was, " when ",
                       connection->ranks.my_name(),
                       " used it, and was moved or cast before backward. Place layers before the "
                       "forward, and leave them there until backward returns"));
}

}  // namespace flexreduce
