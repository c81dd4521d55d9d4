#include "reducer.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

namespace flexreduce {
namespace {

// How long a rank whose backward has raised waits for peers that seem to be in a collective that it
// never issued. They may be unable to answer, and its exception must not wait for the timeout.
constexpr double kSecondsForBlockedPeers = 10;

Bits bits_of(const std::vector<int>& indices) {
  Bits bits;
  for (int index : indices) bits.set(index);
  return bits;
}

}  // namespace

Reducer::Reducer(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
                 const ExpertSetup& experts, c10::Device comm_device, Connection& connection,
                 Options options, Callbacks& callbacks)
    : connection_(connection),
      options_(std::move(options)),
      callbacks_(callbacks),
      registry_(parameters, experts.experts, options_.reduce_dtype),
      group_(std::move(group), comm_device, connection, experts.groups),
      transport_(make_process_group_transport(group_)),
      schedule_(registry_.specs(), bits_of(slotted), policy(), experts.experts),
      buckets_(registry_, schedule_),
      usual_shared_collectives_(experts.experts.any() ? UINT32_MAX : 0) {
  connection.in_flight.add_group(group_.process_group());
  // With one rank there is no order to keep.
  if (group_.is_written_in_python() && group_.size() > 1) schedule_.note_python_group();
  for (int index = 0; index < registry_.size(); ++index) {
    if (registry_[index].tensor.requires_grad()) known_to_be_averaged_.set(index);
    if (group_.is_alone_in(schedule_.specs()[index].partition)) unshared_experts_.set(index);
  }
}

void Reducer::still_waiting(double seconds, int peer) {
  connection_.check_not_dropped(number_in_group_);
  // Once the round is closing, a failure may be the next round's. The close message has this one's.
  if (open_ && round()->state() != RoundState::kEnded) {
    connection_.check_no_failure_before(round()->collectives(), open_->exchanges_before);
  }
  if (open_ && open_->has_failed && seconds >= kSecondsForBlockedPeers &&
      round()->time().shared_collectives() < usual_shared_collectives_) {
    throw Fault::collective_left_unmatched(connection_.ranks.my_name());
  }
  if (open_ && open_->model_collective) return;  // It has its own group's timeout.
  if (const auto reason = callbacks_.still_waiting(ledger_.rounds + 1, seconds, peer)) {
    throw Fault(Fault::kLost, *reason);
  }
}

std::string Reducer::describe_absent_ranks() {
  return callbacks_.describe_absent_ranks(ledger_.rounds + 1);
}

void Reducer::set_interconnect(Interconnect interconnect) {
  interconnect_ = interconnect;
  apply_policy();
}

void Reducer::set_transport(std::unique_ptr<Transport> transport) {
  transport_ = std::move(transport);
  apply_policy();
}

void Reducer::use_shared_memory(int descriptor) {
  set_transport(make_shared_memory_transport(descriptor, group_, connection_));
}

void Reducer::use_comm_hook(std::unique_ptr<c10d::CommHookInterface> hook, CommHookUse use) {
  TORCH_CHECK(!open_, "register_comm_hook cannot be called during backward.");
  set_transport(make_comm_hook_transport(std::move(hook), use, group_));
}

Policy Reducer::policy() const {
  return transport_->policy({options_.bucket_bytes, registry_.is_all_on_cpu(), interconnect_,
                             group_.uses_gloo_for(group_.comm_device().type())});
}

void Reducer::apply_policy() {
  schedule_.set_policy(policy());
  buckets_.follow_layout();
}

bool Reducer::allocates_lazily() const {
  return options_.lazy_bucket_allocation && transport_->abilities().allows_freeing_buckets;
}

void Reducer::reserve_buckets() {
  if (number_in_group_ > 0 && !open_ && !allocates_lazily()) buckets_.reserve(*transport_);
}

void Reducer::prepare_for_backward(bool is_capturing) {
  if (open_) return;  // A forward inside a running backward joins that round.
  caller_streams_ = Streams::of_caller(registry_.devices());
  // A capture cannot wait for earlier work, and it begins by synchronising the device.
  if (is_capturing && !is_capturing_) buckets_.forget_recorded_streams();
  is_capturing_ = is_capturing;
  closing_streams_.reset();
}

void Reducer::finalize_backward() {
  const std::string rank = connection_.ranks.my_name();
  if (open_) {
    throw Fault(Fault::kRefused,
                "finalize_backward() called before all DDP buckets were ready on " + rank +
                    ". Any part of backward may still add to a gradient, so call it after "
                    "backward returns, as should_finalize_after_backward says");
  }
  if (!closing_streams_) {
    throw Fault(Fault::kRefused,
                "finalize_backward() called but no gradient reduction requires finalization on " +
                    rank + ". Call it once after each backward that is not under no_sync()");
  }
  Streams(*std::exchange(closing_streams_, std::nullopt)).join_all();
}

TensorMover::Context Reducer::mover_context() {
  return {registry_, schedule_,  buckets_,    scaled_means_,
          group_,    transport_, connection_, options_.keeps_gradients_apart};
}

void Reducer::begin_no_sync_backward() {
  // A captured graph may use the buckets only if a round pins them.
  if (open_ || no_sync_mover_ || number_in_group_ == 0 || is_capturing_) return;
  no_sync_mover_.emplace(mover_context(), RoundKind::kBackward, caller_streams_);
}

void Reducer::end_no_sync_backward() {
  if (!no_sync_mover_) return;
  no_sync_mover_->finish_writing();
  no_sync_mover_.reset();
  if (allocates_lazily()) buckets_.release();
}

void Reducer::open_round(RoundKind kind) {
  end_no_sync_backward();
  communicate([&] {
    open_.emplace(mover_context(), schedule_, kind, caller_streams_);
    open_->mover.undo_earlier_division();
    if (!is_capturing_)
      open_->tracking.emplace(connection_.in_flight, ledger_.rounds + 1, group_.comm_device());
  });
  closing_streams_.reset();
}

// A parameter on which the ranks have not yet agreed has no index, and is left out.
std::vector<int> Reducer::indices_of(const std::vector<int>& ids) {
  std::vector<int> indices;
  indices.reserve(ids.size());
  for (int id : ids) {
    if (const int index = registry_.all()[id].index; index >= 0) indices.push_back(index);
  }
  return indices;
}

void Reducer::expect(const std::vector<int>& ids) { open_->round.expect(indices_of(ids)); }

void Reducer::replay_accumulations(const std::vector<int>& ids) {
  for (int index : indices_of(ids)) open_->round.end_accumulating(index);
}

void Reducer::note_local_accumulations(const std::vector<int>& ids) {
  for (int index : indices_of(ids)) ledger_.note_mark(index);
}

void Reducer::start_round(double divisor, HoldReason reason) {
  communicate([&] { open_->round.start(connection_.channel(), divisor, reason); });
}

void Reducer::before_accumulating(int id, bool has_user_hook) {
  if (id >= 2) __builtin_prefetch(&registry_.all()[id - 2]);  // Gradients mostly come in reverse.
  Parameter& parameter = registry_.all()[id];
  if (parameter.division) scaled_means_.undo_division(parameter);
  if (open_ && parameter.index >= 0) {
    communicate([&] { open_->round.begin_accumulating(parameter.index); });
    open_->mover.before_accumulating(parameter, has_user_hook && !is_capturing_);
  }
  parameter.version_as_mean.reset();
  if (!parameter.whole_grad().defined()) parameter.is_fresh = true;
}

void Reducer::after_accumulating(int id, bool has_user_hook) {
  Parameter& parameter = registry_.all()[id];
  // A hook may have kept an alias of the gradient, which would not see what is added in the slot.
  if (no_sync_mover_ && parameter.index >= 0 && !has_user_hook)
    no_sync_mover_->move_to_slot(parameter);
  if (!open_) return;
  open_->mover.after_accumulating(parameter);
  if (parameter.index >= 0) open_->round.end_accumulating(parameter.index);
}

bool Reducer::can_add_narrow(int id, const at::Tensor& gradient) {
  return (open_ || no_sync_mover_) && TensorMover::can_add_narrow(registry_.all()[id], gradient);
}

void Reducer::add_narrow(int id, const at::Tensor& gradient) {
  Parameter& parameter = registry_.all()[id];
  if (open_) {
    open_->mover.add_narrow(parameter, gradient, round()->divisor_if_final(parameter.index));
  } else if (no_sync_mover_) {
    no_sync_mover_->add_narrow_in_slot(parameter, gradient);
  } else {  // Another thread's backward has just ended.
    TensorMover::add_to_grad(parameter, gradient);
  }
}

bool Reducer::may_split(int id) {
  const Parameter& table = registry_.all()[id];
  return table.is_agreed && !is_deterministic() && schedule_.may_split(table.index);
}

void Reducer::note_lookup(int id, const at::Tensor& indices) {
  // A captured graph is replayed with other indices, so there all rows are repaired.
  if (!is_capturing_) open_->mover.note_lookup(registry_.all()[id].index, indices);
}

bool Reducer::add_to_table(int id, const at::Tensor& gradient, TablePart part) {
  Parameter& table = registry_.all()[id];
  if (!open_ || !TensorMover::can_add(table, gradient)) return false;
  table.version_as_mean.reset();
  communicate([&] { open_->round.begin_accumulating(table.index); });
  // On trial, a table's slot is last in the layout, and its lookups are added to the dense part.
  const bool travels_first =
      part == TablePart::kDense && schedule_.embedding_rows().split()[table.index];
  open_->mover.add_to_table(table, gradient, part,
                            travels_first ? round()->divisor_if_final(table.index) : std::nullopt);
  if (part == TablePart::kLookup) {
    open_->round.end_accumulating_rows(table.index);
  } else {
    open_->round.end_accumulating(table.index);
  }
  return true;
}

void Reducer::mark_ready(int id) {
  const int index = registry_.all()[id].index;
  if (open_ && index >= 0) communicate([&] { open_->round.mark_ready(index); });
}

void Reducer::before_collective() {
  communicate([&] { open_->round.before_collective(); });
  connection_.latest_model_collective.emplace(round()->collectives(), open_->exchanges_before);
}

void Reducer::before_subgroup_collective(const Subgroup& subgroup) {
  if (!schedule_.times_subgroups()) return before_other_communication();
  communicate([&] { open_->round.before_subgroup_collective(subgroup); });
}

void Reducer::before_send_or_receive(const Subgroup& pair) {
  if (!schedule_.times_subgroups()) return before_other_communication();
  if (may_misorder_collectives() && !schedule_.launches_only_at_ticks()) {
    connection_.in_flight.note_possible_misorder();
  }
  communicate([&] { open_->round.before_send_or_receive(pair); });
}

// Whether some rank may launch buckets before communication that has no shared time, and its
// partner after it. The answer is the same on every rank.
bool Reducer::may_misorder_collectives() const {
  return schedule_.reason_to_hold() == HoldReason::kNone && !schedule_.has_static_graph();
}

void Reducer::before_other_communication() {
  if (may_misorder_collectives()) connection_.in_flight.note_possible_misorder();
  communicate([&] { open_->round.before_other_communication(); });
}

void Reducer::wait_for_model_collective(c10d::Work& work) {
  open_->model_collective = &work;
  const auto forget = c10::make_scope_exit([this] { open_->model_collective = nullptr; });
  communicate([&] { group_.block_until_complete(work); });
}

void Reducer::announce_failure() {
  open_->has_failed = true;
  connection_.announce_failure(round()->collectives());
}

CloseMessage Reducer::close_round(uint16_t flags, const std::optional<Fault>& failure) {
  RECORD_USER_SCOPE("flexreduce::close");
  last_hold_reason_ = open_->round.hold_reason();
  Outcome outcome;
  try {
    communicate([&] {
      const bool was_launching = may_misorder_collectives();
      const bool was_ready_for_sends = schedule_.launches_only_at_ticks();
      outcome = open_->round.close(flags, failure);
      // If the devices are deadlocked, that can be raised only while the round lasts.
      if (was_launching && (outcome.merged.has(CloseMessage::kOtherCommunication) ||
                            (outcome.merged.has(CloseMessage::kSends) && !was_ready_for_sends))) {
        connection_.in_flight.note_possible_misorder();
        connection_.wait_for_collectives_in_flight();
      }
      conclude_round(outcome);
    });
  } catch (const Fault& fault) {
    if (fault.kind == Fault::kLost) throw;
    open_->mover.keep_leftovers();
    end_round();
    throw;
  }
  return std::move(outcome.merged);
}

void Reducer::conclude_round(const Outcome& outcome) {
  RoundStats measured;
  measured.bytes_sent = open_->mover.sparse_bytes();
  const int64_t exchanges = connection_.exchanges();
  const double seconds = connection_.seconds_waited;
  measured.host_messages =
      exchanges - std::max(open_->exchanges_before,
                           std::exchange(connection_.exchanges_at_last_close, exchanges));
  measured.wait_seconds =
      seconds - std::max(open_->seconds_waited_before,
                         std::exchange(connection_.seconds_waited_at_last_close, seconds));
  ledger_.add(outcome, schedule_.specs(), unshared_experts_, measured);
  usual_shared_collectives_ =
      std::max(round()->time().shared_collectives(), outcome.merged.collectives);
  scaled_means_.note_round();
  if (std::exchange(is_capturing_, false)) buckets_.pin();
  end_round();
  closing_streams_ = Streams::of_caller(registry_.devices());

  const bool is_full = transport_->has_run_out_of_memory();
  const bool left_the_cpu =
      outcome.merged.has(CloseMessage::kNewParameters) && !registry_.is_all_on_cpu();
  if (is_full || (left_the_cpu && transport_->abilities().needs_cpu_tensors)) {
    use_process_group();
  }
  buckets_.follow_layout();
  if (is_full) due_warnings_.push_back([this] { callbacks_.warn_shared_memory_full(); });
  note_warnings(outcome);
}

void Reducer::note_warnings(const Outcome& outcome) {
  const Bits outside_buckets = outcome.merged.leftover | outcome.merged.sparse;
  if (transport_->abilities().averages_beyond_group && outside_buckets.any()) {
    const std::string name = registry_[outside_buckets.first()].name;
    due_warnings_.push_back([this, name] { callbacks_.warn_hook_bypassed(name); });
  }
  // A parameter that was not trainable at first has no slot for its first gradient.
  if (const Bits added = outside_buckets - known_to_be_averaged_; added.any()) {
    known_to_be_averaged_ = known_to_be_averaged_ | added;
    std::vector<std::string> names;
    added.for_each([&](int index) { names.push_back(registry_[index].name); });
    due_warnings_.push_back([this, names] { callbacks_.warn_newly_averaged(names); });
  }
  if (ledger_.rounds == options_.unused_rounds) {
    due_warnings_.push_back([this] { callbacks_.warn_unused_parameters(); });
  }
}

void Reducer::warn_after_round() {
  for (const auto& warn : std::exchange(due_warnings_, {})) warn();
}

void Reducer::discard_round() {
  if (!open_) return;
  if (open_->round.state() == RoundState::kWaiting) {
    open_->round.cancel();
  } else {
    open_->mover.drop_sent();
  }
  end_round();
}

void Reducer::end_round() {
  open_.reset();
  connection_.latest_model_collective.reset();
  registry_.clear_gradients_of_freed();
  if (allocates_lazily()) buckets_.release();
}

}  // namespace flexreduce
