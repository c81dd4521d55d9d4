#include "coordinator/wrapper.h"

#include <c10/core/StreamGuard.h>

#include "coordinator/backward.h"

namespace flexreduce {
namespace {

std::atomic<uint64_t> next_creation_order = 0;

}  // namespace

Wrapper::Wrapper(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
                 const ExpertSetup& experts, c10::Device comm_device, int world_size,
                 int constructor_call, Options options, std::shared_ptr<Connection> shared,
                 std::unique_ptr<Callbacks> own)
    : creation_order(next_creation_order++),
      world_size(world_size),
      constructor_call(constructor_call),
      connection(std::move(shared)),
      callbacks(std::move(own)),
      reducer(parameters, slotted, std::move(group), experts, comm_device, *connection,
              std::move(options), *callbacks),
      communication_reporter(reducer, *callbacks),
      timer(comm_device) {}

Wrapper::~Wrapper() {
  // This thread may hold the GIL, so it must not wait. The news only spares peers their timeout.
  const std::unique_lock lock(connection->mutex, std::try_to_lock);
  if (lock && reducer.number_in_group() > 0)
    connection->announce_dropped(reducer.number_in_group());
}

bool Wrapper::has_all_ranks_in(const c10d::ProcessGroup& group) const {
  return reducer.group().is(&group) || group.getSize() == world_size;
}

bool Wrapper::has_other_wrappers() const {
  const Wrappers others = wrappers_on(*connection);
  return std::any_of(others.begin(), others.end(), [this](const auto& other) {
    // An unused copy of this wrapper, as for an average of its weights, is not worth a turn a step.
    return other.get() != this &&
           (other->reducer.number_in_group() > 0 || other->constructor_call != constructor_call);
  });
}

void Wrapper::finish_connecting() {
  reducer.communicate([&] {
    connection->has_several_wrappers = connection->channel().greatest(has_other_wrappers());
  });
  reducer.take_number_in_group();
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

void Wrapper::begin_forward(bool is_capturing) {
  if (current_task() == kNoTask) timer.begin_forward(is_capturing);
  if (join) connection->announce_progress();
  if (at::GradMode::is_enabled()) reducer.reserve_buckets();
  begin_observing_forward();
}

void Wrapper::end_forward(ForwardKind kind, const std::vector<at::Tensor>& outputs) {
  if (kind == ForwardKind::kSynchronising && step_ == Step::kAccumulating)
    kind = ForwardKind::kNoSync;
  end_observing_forward(kind, outputs);
  if (kind != ForwardKind::kTrainsNothing && current_task() == kNoTask) {
    awaited_backward_ = {std::this_thread::get_id(), kind};
    rounds_at_constant_loss_ = -1;
  }
  // The loss counts as part of a forward that is to have a backward.
  if (kind == ForwardKind::kTrainsNothing && current_task() == kNoTask) {
    timer.enter(StepPhase::kBeforeForward);
  }
  if (kind == ForwardKind::kSynchronising) unused_.note_synchronising_forward();
  if (kind == ForwardKind::kNoSync) unused_.note_no_sync_forward();
}

void Wrapper::arm_without_forward() {
  if (step_ == Step::kAccumulating) return;
  set_armed(true);
  unused_.note_synchronising_forward();
  awaited_backward_ = {std::this_thread::get_id(), ForwardKind::kSynchronising};
}

void Wrapper::set_sync_wanted(bool is_wanted) {
  is_sync_wanted_ = is_wanted;
  set_step(step_);
}

void Wrapper::set_step(Step step) {
  step_ = step;
  set_sync_enabled(is_sync_wanted_ && step != Step::kAccumulating);
}

void Wrapper::begin_step(std::optional<double> total_weight) {
  set_step(Step::kAccumulating);
  set_armed(false);
  has_local_gradients_ = false;
  if (total_weight) reducer.scaled_means().begin_weighted_step(*total_weight);
}

void Wrapper::allow_round() { set_step(Step::kMayHaveRound); }

void Wrapper::end_step() {
  set_step(Step::kNone);
  rounds_at_constant_loss_ = -1;
  awaited_backward_.reset();
  reducer.scaled_means().end_weighted_step();
}

bool Wrapper::awaits_backward() const {
  return awaited_backward_ && awaited_backward_->thread == std::this_thread::get_id() &&
         !is_detached();
}

// It has something to train, and this thread has run no round since `.grad` was last cleared.
bool Wrapper::is_in_step_without_round() {
  const auto& parameters = reducer.registry().all();
  const auto trains = [](const Parameter& each) { return each.tensor.requires_grad(); };
  const auto has_grad = [](const Parameter& each) { return each.tensor.grad().defined(); };
  return connection->is_training_thread() && !is_detached() &&
         std::any_of(parameters.begin(), parameters.end(), trains) &&
         (has_local_gradients_ || std::none_of(parameters.begin(), parameters.end(), has_grad));
}

bool Wrapper::take_constant_loss() {
  if (reducer.round()) return false;
  if (awaits_backward()) {
    const ForwardKind forward = std::exchange(awaited_backward_, std::nullopt)->forward;
    if (forward != ForwardKind::kSynchronising || (!is_armed() && !is_sync_enabled())) return false;
  } else if (all_wrappers().size() > 1 || !is_sync_enabled() || !is_in_step_without_round()) {
    return false;  // The forward may have been skipped too, but then nothing says whose it was.
  } else {
    std::vector<at::Tensor> trained;
    for (const Parameter& each : reducer.registry().all()) {
      if (each.tensor.requires_grad()) trained.push_back(each.tensor);
    }
    report_local_gradients("zero", trained);
  }
  open_round(RoundKind::kSyncGradients, HoldReason::kNoBackward);
  rounds_at_constant_loss_ = rounds_opened_;
  return true;
}

void Wrapper::prepare_for_backward(bool is_capturing) {
  if (current_task() == kNoTask && !reducer.round()) {
    connection->note_training_thread();
    free_removed_parameters();
  }
  track_parameters();
  reducer.prepare_for_backward(is_capturing);
}

void Wrapper::open_round(RoundKind kind, HoldReason reason) {
  if (join) join->open_round(kind);
  // That of `sync_gradients()` may stand in for an auxiliary one, which only its close will show.
  const bool may_be_auxiliary = kind == RoundKind::kAuxiliary || kind == RoundKind::kSyncGradients;
  earlier_means_ =
      may_be_auxiliary && has_comm_hook() ? EarlierMeans(reducer.registry()) : EarlierMeans();
  timer.enter(StepPhase::kBackward);
  reducer.open_round(kind);
  ++rounds_opened_;
  has_local_gradients_ = false;
  awaited_backward_.reset();
  hold_reason_ = reason;
  set_armed(false);
}

void Wrapper::open_round_in_backward(RoundKind kind, Opening opening) {
  RECORD_USER_SCOPE("flexreduce::open");
  // If a constant loss stood in for this backward by mistake, the peers have gone on, and all
  // raise.
  if (rounds_at_constant_loss_ == rounds_opened_) kind = RoundKind::kRepeat;
  const bool accepts_late_gradients = !has_comm_hook() && !is_deterministic();
  if (opening != Opening::kInOutermostTask) {
    open_round(kind, HoldReason::kInnerBackward);
    const auto ids = follow_inner_task(opening == Opening::kInInnerTaskAlone &&
                                       may_start_in_inner_task_ && accepts_late_gradients);
    if (!ids) return;
    reducer.expect(*ids);
    hold_reason_ = HoldReason::kNone;
    return start_round({});
  }
  open_round(kind, HoldReason::kNone);
  const Expected expected = follow_outermost_task(accepts_late_gradients,
                                                  [this](int id) { return reducer.may_split(id); });
  reducer.expect(expected.ids);
  if (!expected.has_user_hook) reducer.allow_packing_on_arrival();
  hook_casts();
  // A hook may run a backward of its own.
  if (expected.has_user_hook && is_deterministic())
    hold_reason_ = HoldReason::kHookWhileDeterministic;
  if (expected.has_new_function) hold_reason_ = HoldReason::kNewFunction;
  for (const TableUses& table : expected.tables) {
    for (size_t at = 0; at < table.lookups.size(); ++at) {
      const c10::OptionalStreamGuard on_stream_of_forward(table.lookups[at]->stream());
      reducer.note_lookup(table.id, table.indices[at]);
    }
  }
}

void Wrapper::begin_no_sync_backward() {
  reducer.begin_no_sync_backward();
  hook_casts();
}

bool Wrapper::is_auxiliary_backward(std::vector<int> ids, const Wrappers& others) {
  if (reducer.round() || reducer.options().find_unused_parameters) return false;
  ids.insert(ids.end(), local_accumulations_.begin(), local_accumulations_.end());
  bool reaches_any = false;
  for (int id : ids) {
    const Parameter& parameter = reducer.registry().all()[id];
    const auto has_it = [&](const auto& other) { return other->tracks(parameter.tensor); };
    if (std::any_of(others.begin(), others.end(), has_it)) continue;
    if (!unused_.contains(parameter.index)) return false;
    reaches_any = true;
  }
  return reaches_any;
}

void Wrapper::open_auxiliary_round() {
  open_round(RoundKind::kAuxiliary, HoldReason::kAuxiliaryBackward);
  reducer.replay_accumulations(local_accumulations_);
  // Inside `Join` the means are scaled for the round, so they have to take part in it.
  if (!join) reducer.leave_out_means();
}

void Wrapper::start_round_at_close(const TurnRequest& merged) {
  const bool could_have_started =
      allows_launching(hold_reason_) && hold_reason_ != HoldReason::kInnerBackward;
  if (could_have_started) hold_reason_ = HoldReason::kOtherWrapper;
  // Since this round opened, another wrapper's may have divided an expert that both have.
  for (Parameter& parameter : reducer.registry().all())
    reducer.scaled_means().undo_division(parameter);
  start_round(merged);
}

void Wrapper::start_round(const TurnRequest& merged) {
  const int ranks = join ? join->start_round(merged) : connection->ranks.size();
  reducer.start_round(reducer.scaled_means().total_weight().value_or(ranks), hold_reason_);
}

void Wrapper::close_round(const std::optional<Fault>& failure) {
  const RoundKind kind = reducer.round()->kind();
  if (step_ != Step::kNone) set_step(Step::kAccumulating);
  CloseMessage mine;
  mine.set_if(CloseMessage::kKeepBuffers, !buffers.are_wanted && kind != RoundKind::kJoined);
  mine.set_if(CloseMessage::kHasOtherWrappers, has_other_wrappers());
  // Only some ranks may have a wrapper on another group, and those would not start early.
  const bool has_other_groups = wrappers_on(*connection).size() < all_wrappers().size();
  mine.set_if(CloseMessage::kInnerRoundIsUnpredictable,
              !take_inner_steadiness() || has_other_groups);
  may_start_in_inner_task_ = false;
  unused_.add_flags(mine, kind);
  UnusedParameters unused = std::exchange(unused_, {});  // After an error nothing is awaited.
  const EarlierMeans earlier_means = std::exchange(earlier_means_, {});
  const CloseMessage merged = reducer.close_round(mine.flags, failure);
  if (merged.has(CloseMessage::kAuxiliary) && has_comm_hook()) {
    reducer.communicate([&] { earlier_means.restore(reducer.registry(), connection->channel()); });
  }
  // The ranks must agree on this, since a collective launches buckets only in a started round.
  may_start_in_inner_task_ =
      !merged.has(CloseMessage::kInnerRoundIsUnpredictable) && !merged.has(CloseMessage::kTicks) &&
      !merged.has(CloseMessage::kSends) && !merged.has(CloseMessage::kOtherCommunication);
  unused.learn(merged);
  unused_ = unused;
  if (join) join->note_shared_means();
  buffers.are_due = !merged.has(CloseMessage::kKeepBuffers);
  connection->has_several_wrappers = merged.has(CloseMessage::kHasOtherWrappers);
  connection->note_round(reducer.schedule().can_order_communication());
}

void Wrapper::after_round() {
  // Beside a rank that has run out of inputs, every other would seem slow.
  if (join && join->has_joined_ranks()) timer.abandon_step();
  const Ledger& ledger = reducer.ledger();
  timer.end_step(ledger.rounds, ledger.last.bytes_sent + ledger.last.bytes_repaired,
                 ledger.last.bytes_skipped);
  if (std::exchange(buffers.has_hook_futures, false)) callbacks->wait_for_futures();
  reducer.warn_after_round();
}

std::vector<at::Tensor> Wrapper::end_backward(bool has_had_round) {
  if (!has_had_round && !local_accumulations_.empty()) {
    has_local_gradients_ = true;
    rounds_at_constant_loss_ = -1;
    if (awaited_backward_ && awaited_backward_->forward == ForwardKind::kNoSync)
      awaited_backward_.reset();
    unused_.note_local_backward();
    reducer.note_local_accumulations(local_accumulations_);
  }
  reducer.end_no_sync_backward();
  if (join) join->end_backward();
  if (local_accumulations_.empty()) return {};
  const std::set<int> ids(local_accumulations_.begin(), local_accumulations_.end());
  local_accumulations_.clear();
  const Wrappers wrappers = all_wrappers();
  std::vector<at::Tensor> reached;
  for (int id : ids) {
    Parameter& parameter = reducer.registry().all()[id];
    parameter.note_if_gradient_is_unshared();
    // Another wrapper may average a parameter that it shares with this one.
    const auto has_it = [&](const auto& other) {
      return other.get() != this && other->tracks(parameter.tensor);
    };
    if (std::none_of(wrappers.begin(), wrappers.end(), has_it)) reached.push_back(parameter.tensor);
  }
  return reached;
}

void Wrapper::report_local_gradients(const char* source,
                                     const std::vector<at::Tensor>& parameters) {
  constexpr size_t kSampleSize = 8;  // So that Python's work does not grow with the model.
  const size_t count = std::min(kSampleSize, parameters.size());
  std::vector<at::Tensor> sample;
  for (size_t at = 0; at < count && connection->ranks.size() > 1; ++at) {
    sample.push_back(parameters[at * parameters.size() / count]);
  }
  if (!sample.empty()) callbacks->note_local_gradients(source, sample);
}

void Wrapper::confirm_parameters() {
  if (has_unconfirmed_parameters_.exchange(false)) callbacks->confirm_parameters();
}

void Wrapper::reached(const Forward* output_of) {
  Backward::current()->on_hook(std::static_pointer_cast<Wrapper>(shared_from_this()), output_of);
}

// A collective in here is the model's own, and is counted. So the mutex is not held for it.
at::Tensor Wrapper::adapt_subclass(int id, const at::Tensor& gradient) {
  std::unique_lock lock(connection->mutex);
  const at::Tensor parameter = reducer.registry().all()[id].tensor;
  lock.unlock();
  return placed_like(parameter, gradient);
}

void Wrapper::before_accumulating(int id) {
  const std::lock_guard lock(connection->mutex);  // Each device has its own autograd thread.
  Parameter& parameter = reducer.registry().all()[id];
  if (!reducer.round()) {
    local_accumulations_.push_back(id);
    if (join && unused_.contains(parameter.index)) {
      join->copy_before_accumulating(id, parameter.whole_grad());
    }
  }
  reducer.before_accumulating(id, has_hook_after_accumulating(parameter.tensor));
}

void Wrapper::after_accumulating(int id) {
  const std::lock_guard lock(connection->mutex);
  reducer.after_accumulating(id, has_hook_after_accumulating(reducer.registry().all()[id].tensor));
}

bool Wrapper::can_add_narrow(int id, const at::Tensor& gradient) {
  const std::lock_guard lock(connection->mutex);
  return reducer.can_add_narrow(id, gradient);
}

void Wrapper::add_narrow(int id, const at::Tensor& gradient) {
  const std::lock_guard lock(connection->mutex);
  reducer.add_narrow(id, gradient);
}

bool Wrapper::add_to_table(int id, const at::Tensor& gradient, TablePart part) {
  const std::lock_guard lock(connection->mutex);
  return reducer.add_to_table(id, gradient, part);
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

void Wrapper::refuse_late_hook(int id) {
  throw Fault(Fault::kRefused,
              c10::str("a hook was put on '", reducer.registry().all()[id].name,
                       "' during backward on ", connection->ranks.my_name(),
                       ", and would see only a part of its gradient, since the rest has been sent. "
                       "Register the hook before backward"));
}

}  // namespace flexreduce
