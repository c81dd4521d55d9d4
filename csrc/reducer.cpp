#include "reducer.h"

#include "host/group_channel.h"
#include "host/interrupt.h"

namespace flexreduce {
namespace {

constexpr std::chrono::seconds kGraceForLeavers{3};
// A shorter wait is left to finish, so that Ctrl-C in a healthy job leaves its group usable.
constexpr double kSecondsBeforeInterrupting = 2;

Bits bits_of(const std::vector<int>& indices) {
  Bits bits;
  for (int index : indices) bits.set(index);
  return bits;
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

Reducer::Reducer(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
                 c10::Device home, Ranks ranks, Options options, std::unique_ptr<Owner> owner)
    : ranks_(std::move(ranks)),
      options_(std::move(options)),
      owner_(std::move(owner)),
      registry_(parameters, options_.reduce_dtype),
      group_(std::move(group), home, *this),
      transport_(make_process_group_transport(group_)),
      schedule_(registry_.items(), bits_of(slotted), policy()),
      buffers_(registry_, schedule_),
      divisor_(ranks_.size()) {}

// Runs a step that involves other ranks. A fault that all of them share leaves them in step. After
// any other error they are not, and the peers must be told rather than left waiting.
template <class Step>
void Reducer::communicate(Step&& step) {
  std::optional<Fault> fault;
  try {
    if (breakdown_) throw Fault(Fault::kLost, "this wrapper cannot go on, since " + *breakdown_);
    return step();
  } catch (const Fault& thrown) {
    fault = thrown;
  } catch (const GroupError& error) {
    fault = explain(error);
  } catch (const std::exception& error) {
    break_down_and_abort(ranks_.my_name() +
                         " stopped while synchronising: " + first_line(error.what()));
    throw;
  }
  if (fault->kind == Fault::kLost) {
    break_down_and_abort(fault->what());
  } else if (open_) {
    open_->mover.keep_leftovers();
    end_round();
  }
  owner_->raise(*fault);
}

Fault Reducer::explain(const GroupError& error) {
  try {
    // The group may hear of a death a moment before the channel does.
    for (int tick = 0; sockets_ && tick < 20; ++tick) {
      sockets_->check_peers(std::chrono::seconds(0));
      std::this_thread::sleep_for(Wait::kTick);
    }
  } catch (const Fault& fault) {
    return fault;
  }
  return {Fault::kLost,
          c10::str("a collective failed on ", ranks_.my_name(), ": ",
                   owner_->absentees(ledger_.rounds + 1), ". The backend said: ", error.what())};
}

void Reducer::break_down(const std::string& reason) noexcept {
  if (breakdown_) return;
  breakdown_ = reason;
  if (sockets_) sockets_->give_up(reason);
  if (open_) open_->mover.drop_sent();
  open_.reset();
  has_failed_round_ = false;
}

void Reducer::break_down_and_abort(const std::string& reason) noexcept {
  if (breakdown_) return;
  break_down(reason);
  group_.abort();
}

bool Reducer::allocates_lazily() const {
  return options_.lazy_bucket_allocation && transport_->abilities().allows_freeing_buckets;
}

void Reducer::end_round() {
  open_.reset();
  if (allocates_lazily()) buffers_.release();
}

void Reducer::still_waiting(double seconds, int peer) {
  const bool is_interrupted = InterruptWatch::has_seen_interrupt();
  TORCH_CHECK(!is_interrupted || seconds < kSecondsBeforeInterrupting, "KeyboardInterrupt");
  if (sockets_) sockets_->check_peers(kGraceForLeavers);
  if (const auto reason = owner_->still_waiting(ledger_.rounds + 1, seconds, peer)) {
    throw Fault(Fault::kLost, *reason);
  }
}

void Reducer::connect_sockets(const std::vector<int>& outgoing, const std::vector<int>& incoming) {
  auto sockets =
      std::make_unique<SocketChannel>(ranks_, outgoing, incoming, static_cast<WaitMonitor&>(*this));
  sockets_ = sockets.get();
  channel_ = std::move(sockets);
}

void Reducer::connect_through_group() { channel_ = std::make_unique<GroupChannel>(ranks_, group_); }

void Reducer::note_one_host() {
  is_one_host_ = true;
  apply_policy();
}

void Reducer::use_transport(std::unique_ptr<Transport> transport) {
  transport_ = std::move(transport);
  if (!transport_->abilities().allows_repair) distrust_predicted_uses();
  apply_policy();
}

void Reducer::use_process_group() { use_transport(make_process_group_transport(group_)); }

void Reducer::use_shared_memory(int descriptor) {
  use_transport(make_shared_memory_transport(descriptor, group_, *this));
}

void Reducer::use_comm_hook(std::unique_ptr<c10d::CommHookInterface> hook) {
  TORCH_CHECK(!open_, "register_comm_hook cannot be called during backward.");
  use_transport(make_comm_hook_transport(std::move(hook), group_));
}

Policy Reducer::policy() const {
  return transport_->policy({options_.bucket_bytes, registry_.is_all_on_cpu(), is_one_host_});
}

void Reducer::apply_policy() {
  schedule_.set_policy(policy());
  buffers_.follow_layout();
}

void Reducer::update_parameters(const NamedTensors& parameters) {
  registry_.update(parameters);
  track_parameters();
}

void Reducer::track_parameters() {
  int id = 0;
  for (const Parameter& parameter : registry_.all()) {
    registry_.prefetch(id);  // An id is nearly always the index.
    track(id++, parameter.tensor);
  }
}

Bytes Reducer::exchange_least(const Bytes& mine) {
  Bytes heard;
  communicate([&] { heard = channel_->exchange(Topic::kFirst, mine); });
  return heard;
}

void Reducer::wait_before_buffer_broadcast() {
  if (sockets_) communicate([&] { channel_->exchange(Topic::kBuffers, {}); });
}

void Reducer::begin_forward() {
  if (channel_ && !open_ && !breakdown_ && !allocates_lazily() && at::GradMode::is_enabled()) {
    buffers_.reserve(*transport_);
  }
  begin_watching_forward();
}

void Reducer::prepare_for_backward(bool is_capturing) {
  track_parameters();
  if (open_) return;  // A forward inside a running backward joins that round.
  caller_thread_ = std::this_thread::get_id();
  caller_streams_ = Streams::of_caller(registry_.devices());
  // A capture cannot wait for earlier work, and it begins by synchronising the device.
  if (is_capturing && !is_capturing_) buffers_.forget_recorded_streams();
  is_capturing_ = is_capturing;
  closing_streams_.reset();
}

void Reducer::finalize_backward() {
  if (open_) {
    owner_->raise({Fault::kRefused,
                   "finalize_backward() called before all DDP buckets were ready on " +
                       ranks_.my_name() +
                       ". Any part of backward may still add to a gradient, so call it after "
                       "backward returns, as should_finalize_after_backward says"});
  }
  if (!closing_streams_) {
    owner_->raise(
        {Fault::kRefused,
         "finalize_backward() called but no gradient reduction requires finalization on " +
             ranks_.my_name() + ". Call it once after each backward that is not under no_sync()"});
  }
  Streams(*std::exchange(closing_streams_, std::nullopt)).join_all();
}

void Reducer::run_round(bool as_shadow) {
  if (open_ || current_task() != kNoTask) {
    owner_->raise({Fault::kRefused, "sync_gradients() was called during backward on " +
                                        ranks_.my_name() + ": call it after backward returns"});
  }
  should_warn_of_bypass_ = should_warn_of_bypass_ && as_shadow;
  disarm();
  open_round(Opening::kEither);
  overlap_off_ = "the round was run by sync_gradients(), or for a rank that had joined";
  if (as_shadow) {
    open_->mover.become_shadow();
    open_->flags = Summary::kShadow;
  }
  finish_round(std::nullopt);
}

void Reducer::open_round(Opening opening) {
  finish_failed_round();
  communicate([&] {
    open_.emplace(TensorMover::Context{registry_, schedule_, buffers_, group_, foreign_, transport_,
                                       channel_, options_.keeps_gradients_apart},
                  schedule_, divisor_, caller_streams_);
  });
  closing_streams_.reset();
  if (opening == Opening::kFresh) open_->flags = Summary::kFresh;
  if (opening == Opening::kRepeat) open_->flags = Summary::kRepeat;
  open_->exchanges_before = channel_ ? channel_->exchanges() : 0;
  seconds_waited = 0;
}

bool Reducer::are_foreign_collectives_safe() const {
  return are_graphs_promised_equal_ && !schedule_.graphs_have_differed();
}

const char* Reducer::explain_holding(HoldReason reason) const {
  if (reason == HoldReason::kInnerBackward) {
    return "the round opened in an inner backward, or in a graph that the wrapper did not make";
  }
  if (reason == HoldReason::kOtherWrapper) return "an earlier wrapper may be in the same backward";
  if (schedule_.completed_rounds() == 0) return "the first round looks for other collectives";
  if (reason == HoldReason::kNewFunction)
    return "a custom autograd Function ran for the first time";
  if (are_foreign_collectives_safe()) return nullptr;
  if (schedule_.has_seen_foreign()) {
    return "other collectives run during backward (static_graph=True overlaps them, as long as "
           "all ranks run the same graph)";
  }
  if (!foreign_.can_see()) {
    return "this backend does not count its collectives (static_graph=True overlaps anyway)";
  }
  return nullptr;
}

void Reducer::expect(const std::vector<int>& awaited, HoldReason reason) {
  overlap_off_ = explain_holding(reason);
  Pace pace = overlap_off_ ? Pace::kPackEarly : Pace::kLaunch;
  // Another wrapper may have a shared parameter's gradient in flight.
  if (!channel_ || reason == HoldReason::kInnerBackward || reason == HoldReason::kOtherWrapper) {
    pace = Pace::kWait;
  }
  std::vector<int> indices;
  indices.reserve(awaited.size());
  for (int id : awaited) {
    if (const int index = registry_.all()[id].index; index >= 0) indices.push_back(index);
  }
  communicate(
      [&] { open_->round.open(indices, pace, are_foreign_collectives_safe(), channel_.get()); });
}

void Reducer::before_mark(int id) {
  if (id >= 2) __builtin_prefetch(&registry_.all()[id - 2]);  // Marks mostly come in reverse.
  Parameter& parameter = registry_.all()[id];
  if (open_ && !has_failed_round_ && parameter.index >= 0) {
    open_->mover.before_accumulating(parameter);
    open_->round.begin_mark(parameter.index);
  }
  if (!parameter.grad().defined()) parameter.is_fresh = true;
}

void Reducer::after_mark(int id) {
  if (!open_ || has_failed_round_) return;
  Parameter& parameter = registry_.all()[id];
  open_->mover.after_accumulating(parameter);
  if (parameter.index >= 0) open_->round.end_mark(parameter.index);
}

void Reducer::settle(int id) {
  const int index = registry_.all()[id].index;
  if (index >= 0) communicate([&] { open_->round.settle(index); });
}

void Reducer::finish_round(std::optional<Fault> error) {
  RECORD_USER_SCOPE("flexreduce::close");
  communicate([&] {
    if (!channel_) foreign_.as_ours([&] { owner_->connect(); });
    const uint8_t flags = open_->flags | (wants_buffers_ ? 0 : Summary::kKeepBuffers);
    const Outcome outcome = open_->round.close(*channel_, flags, std::move(error));
    record(outcome);
  });
  if (std::exchange(is_close_awaited_, false)) owner_->round_closed();
  if (ledger_.rounds == options_.unused_rounds) owner_->warn_unused_parameters();
}

void Reducer::record(const Outcome& outcome) {
  RoundStats measured;
  measured.bytes_sent = open_->mover.sparse_bytes();
  measured.host_messages = channel_->exchanges() - open_->exchanges_before;
  measured.wait_seconds = seconds_waited;
  ledger_.add(outcome, schedule_.items(), measured);
  are_buffers_due_ = !outcome.merged.has(Summary::kKeepBuffers);
  set_repeats_enabled(!outcome.merged.has(Summary::kShadow));
  if (std::exchange(is_capturing_, false)) buffers_.pin();
  end_round();
  closing_streams_ = Streams::of_caller(registry_.devices());
  const bool is_full = transport_->has_run_out_of_memory();
  const bool left_the_cpu =
      outcome.merged.has(Summary::kNewParameters) && !registry_.is_all_on_cpu();
  if (is_full || (left_the_cpu && transport_->abilities().needs_cpu_tensors)) use_process_group();
  buffers_.follow_layout();
  if (is_full) owner_->warn_shared_memory_full();
}

Fault Reducer::own_failure() const {
  return {Fault::kPeerBackward,
          "backward raised on " + ranks_.my_name() +
              ", so this step's gradients are incomplete. Call zero_grad() on every rank, then "
              "repeat or skip the step"};
}

void Reducer::fail_round() noexcept {
  if (!open_) return;
  // Peers may be waiting in one of the model's own collectives, which this rank will never issue.
  // Waiting for them here would hide the exception, so the round is left for the next forward.
  if (!open_->round.has_launched() && (schedule_.has_seen_foreign() || foreign_.has_seen())) {
    has_failed_round_ = true;
    return;
  }
  // A device's thread may be the last to let go of a failed task. Python's caller waits for this,
  // but one in C++ does not, and a gradient that was published now could outlive its `zero_grad`.
  if (std::this_thread::get_id() != caller_thread_) open_->mover.become_shadow();
  try {
    finish_round(own_failure());
  } catch (...) {  // The backward's own exception is on its way to the user.
  }
}

void Reducer::finish_failed_round() {
  const bool never_ended = current_task() == kNoTask && forget_unfinished_backward();
  if (!open_ || !(never_ended || has_failed_round_)) return;
  has_failed_round_ = false;
  // The user has moved on, and may have zeroed the gradients: nothing may be written to them now.
  open_->mover.become_shadow();
  try {
    finish_round(own_failure());
  } catch (...) {
    if (breakdown_) throw;
  }
  if (never_ended) owner_->warn_unfinished_backward();
}

void Reducer::bypassed(int id) {
  if (!std::exchange(should_warn_of_bypass_, false) || ranks_.size() == 1) return;
  owner_->warn_bypassed(registry_.all()[id].name);
}

void Reducer::refuse_moved(int id, const std::string& was) {
  owner_->raise(
      {Fault::kRefused,
       c10::str("parameter '", registry_.all()[id].name, "' was ", was, " when ", ranks_.my_name(),
                " used it, and was moved or cast before backward. Place layers before "
                "the forward, and leave them there until backward returns")});
}

}  // namespace flexreduce
