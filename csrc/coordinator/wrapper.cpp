#include "coordinator/wrapper.h"

#include <c10/core/StreamGuard.h>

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
  std::atomic<uint64_t> next_creation_order = 0;
};

}  // namespace

Wrapper::Wrapper(Setup setup, std::shared_ptr<Connection> shared, std::unique_ptr<Callbacks> own)
    : creation_order(WrapperList::get().next_creation_order++),
      world_size(setup.world_size),
      constructor_call(setup.constructor_call),
      connection(std::move(shared)),
      callbacks(std::move(own)),
      reducer(setup.parameters, setup.slotted, std::move(setup.group), setup.comm_device,
              *connection, std::move(setup.options), *callbacks),
      timer(setup.comm_device) {}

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
  if (lock && reducer.number_in_group() > 0)
    connection->announce_dropped(reducer.number_in_group());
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

bool Wrapper::has_all_ranks_in(const c10d::ProcessGroup& group) const {
  return reducer.group().is(&group) || group.getSize() == world_size;
}

bool Wrapper::has_other_wrappers() const {
  const Wrappers others = all_on_group();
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
  if (join_rules_) connection->announce_progress();
  if (at::GradMode::is_enabled()) reducer.reserve_buckets();
  begin_recording_forward();
}

void Wrapper::end_forward(ForwardKind kind, const std::vector<at::Tensor>& outputs) {
  end_recording_forward(kind, outputs);
  // The loss counts as part of a forward that is to have a backward.
  if (kind == ForwardKind::kTrainsNothing && current_task() == kNoTask) {
    timer.enter(StepPhase::kBeforeForward);
  }
  if (kind == ForwardKind::kSynchronising) unused_.note_synchronising_forward();
  if (kind == ForwardKind::kNoSync) unused_.note_no_sync_forward();
}

void Wrapper::arm_by_hand() {
  set_armed(true);
  unused_.note_synchronising_forward();
}

void Wrapper::prepare_for_backward(bool is_capturing) {
  if (current_task() == kNoTask && !reducer.round()) {
    connection->note_training_thread();
    free_removed_parameters();
  }
  track_parameters();
  reducer.prepare_for_backward(is_capturing);
}

void Wrapper::broadcast_buffers(int source, const TurnRequest& merged) {
  are_buffers_due_ = merged.buffers_stay_due[reducer.number_in_group()];
  // A rank that asked for another wrapper's buffers has not looked at these.
  const bool may_have_changed = merged.may_have_changed_buffers || merged.buffers.count() > 1;
  callbacks->broadcast_buffers(source, current_task() != kNoTask, may_have_changed);
}

void Wrapper::set_join_rules(std::optional<JoinRules> rules) {
  join_rules_ = rules;
  joined_ranks_ = {};
  joined_means_.forget_shared();
}

void Wrapper::open_round(RoundKind kind, HoldReason reason) {
  const bool is_second_backward = kind == RoundKind::kRepeat || kind == RoundKind::kAuxiliary;
  if (is_second_backward && joined_ranks_.any() && join_rules_->has_other_joinables) {
    const Ranks& ranks = connection->ranks;
    throw Fault(Fault::kRefused,
                ranks.my_name() + " ran a second backward after one forward, which " +
                    ranks.name_of(joined_ranks_.first()) +
                    " cannot follow: it has joined, and the Join has a joinable that is not a "
                    "FlexDDP. Run a forward for each backward, or add the losses");
  }
  // A round by hand may stand in for an auxiliary one, which only its close will show.
  const bool may_be_auxiliary = kind == RoundKind::kAuxiliary || kind == RoundKind::kSyncGradients;
  earlier_means_ =
      may_be_auxiliary && has_comm_hook() ? EarlierMeans(reducer.registry()) : EarlierMeans();
  timer.enter(StepPhase::kBackward);
  reducer.open_round(kind);
  ++rounds_opened_;
  hold_reason_ = reason;
  set_armed(false);
}

void Wrapper::open_round_in_backward(RoundKind kind, Opening opening) {
  RECORD_USER_SCOPE("flexreduce::open");
  if (opening != Opening::kInOutermostTask) {
    open_round(kind, HoldReason::kInnerBackward);
    const auto ids = follow_inner_task(opening == Opening::kInInnerTaskAlone &&
                                       may_start_in_inner_task_ && !has_comm_hook());
    if (!ids) return;
    reducer.expect(*ids);
    return start_round({}, hold_reason_ = HoldReason::kNone);
  }
  open_round(kind, HoldReason::kNone);
  const Expected expected =
      follow_outermost_task(!has_comm_hook(), [this](int id) { return reducer.may_split(id); });
  reducer.expect(expected.ids);
  if (!expected.has_user_hook) reducer.allow_packing_on_arrival();
  hook_casts();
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
  if (!join_rules_) reducer.leave_out_means();
}

void Wrapper::start_round_at_open(const TurnRequest& merged) { start_round(merged, hold_reason_); }

void Wrapper::start_round_at_close(const TurnRequest& merged) {
  const bool could_have_started =
      hold_reason_ == HoldReason::kNone || hold_reason_ == HoldReason::kNewFunction;
  start_round(merged, could_have_started ? HoldReason::kOtherWrapper : hold_reason_);
}

void Wrapper::start_round(const TurnRequest& merged, HoldReason reason) {
  int divisor = connection->ranks.size();
  const int active_ranks = divisor - merged.joined_ranks.count();
  if (join_rules_) {
    joined_ranks_ = merged.joined_ranks;
    if (join_rules_->divides_by_active_ranks) divisor = active_ranks;
  }
  // A comm hook divides by the size of the group, whatever the divisor.
  const int divided_by = has_comm_hook() ? connection->ranks.size() : divisor;
  if (divided_by != active_ranks) {
    scale_means_for_joined_ranks(static_cast<double>(divided_by) / active_ranks,
                                 merged.auxiliary_rounds[reducer.number_in_group()]);
  }
  reducer.start_round(divisor, reason);
}

void Wrapper::note_shared_means() {
  joined_means_.forget_shared();
  if (!joined_ranks_.any()) return;
  for (const auto& other : all_on_group()) {
    if (other.get() == this) continue;
    for (Parameter& parameter : reducer.registry().all()) {
      if (parameter.grad().defined() && other->tracks(parameter.tensor)) {
        joined_means_.note_shared(parameter.grad());
      }
    }
  }
}

void Wrapper::scale_means_for_joined_ranks(double factor, bool is_auxiliary) {
  if (reducer.round()->kind() == RoundKind::kJoined) return;
  // A rank that calls sync_gradients() in place of an auxiliary backward holds the same means.
  if (is_auxiliary) return joined_means_.scale_earlier_parts(reducer.registry(), factor);
  const Wrappers wrappers = all_on_group();
  std::vector<const JoinedMeans*> others;
  for (const auto& other : wrappers) {
    if (other.get() != this) others.push_back(&other->joined_means_);
  }
  JoinedMeans::scale_shared(others, reducer.registry(), factor);
}

void Wrapper::close_round(const std::optional<Fault>& failure) {
  const RoundKind kind = reducer.round()->kind();
  CloseMessage mine;
  mine.set_if(CloseMessage::kKeepBuffers, !wants_buffers_ && kind != RoundKind::kJoined);
  mine.set_if(CloseMessage::kHasOtherWrappers, has_other_wrappers());
  mine.set_if(CloseMessage::kHasDigest, !digest_.empty());
  // Only some ranks may have a wrapper on another group, and those would not start early.
  const bool has_other_groups = all_on_group().size() < all().size();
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
  may_start_in_inner_task_ = !merged.has(CloseMessage::kInnerRoundIsUnpredictable) &&
                             merged.collectives == 0 &&
                             !merged.has(CloseMessage::kOtherCommunication);
  unused.learn(merged);
  unused_ = unused;
  if (merged.has(CloseMessage::kHasDigest)) exchange_digests();
  note_shared_means();
  are_buffers_due_ = !merged.has(CloseMessage::kKeepBuffers);
  connection->has_several_wrappers = merged.has(CloseMessage::kHasOtherWrappers);
  connection->allows_turns_in_backward = reducer.schedule().can_order_communication();
}

void Wrapper::exchange_digests() {
  const std::string mine = digest_.empty() ? "none" : std::exchange(digest_, "");
  Bytes lines;
  reducer.communicate([&] { lines = connection->channel().exchange(Topic::kLines, mine + '\n'); });
  // Ranks that have joined have missed steps, so a difference would say nothing.
  if (!joined_ranks_.any()) exchanged_digests_ = split_lines(lines);
}

void Wrapper::after_round() {
  // Beside a rank that has run out of inputs, every other would seem slow.
  if (joined_ranks_.any()) timer.abandon_step();
  const Ledger& ledger = reducer.ledger();
  timer.end_step(ledger.rounds, ledger.last.bytes_sent + ledger.last.bytes_repaired,
                 ledger.last.bytes_skipped);
  if (std::exchange(has_futures_, false)) callbacks->wait_for_futures();
  if (!exchanged_digests_.empty())
    callbacks->compare_digests(std::exchange(exchanged_digests_, {}));
  reducer.warn_after_round();
}

std::vector<int> Wrapper::end_backward(bool has_had_round) {
  if (!has_had_round && !local_accumulations_.empty()) {
    unused_.note_local_backward();
    reducer.note_local_accumulations(local_accumulations_);
  }
  reducer.end_no_sync_backward();
  joined_means_.forget_copies();
  for (int id : local_accumulations_) reducer.registry().all()[id].note_if_gradient_is_unshared();
  return std::exchange(local_accumulations_, {});
}

void Wrapper::confirm_parameters() {
  if (has_unconfirmed_parameters_.exchange(false)) callbacks->confirm_parameters();
}

void Wrapper::reached(const Forward* output_of) {
  Backward::current()->on_hook(std::static_pointer_cast<Wrapper>(shared_from_this()), output_of);
}

void Wrapper::before_accumulating(int id) {
  const std::lock_guard lock(connection->mutex);  // Each device has its own autograd thread.
  Parameter& parameter = reducer.registry().all()[id];
  if (!reducer.round()) {
    local_accumulations_.push_back(id);
    if (join_rules_ && unused_.contains(parameter.index)) {
      joined_means_.copy_before_accumulating(id, parameter.grad());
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
