// A round while backward runs: which bucket launches when.
#include "schedule/round.h"

#include <utility>

namespace flexreduce {

RoundState Round::handle(RoundEvent event) {
  const std::optional<RoundState> next = next_state(state_, event);
  if (!next) {
    throw std::logic_error("flexreduce: event " + std::to_string(static_cast<int>(event)) +
                           " reached a round in state " + std::to_string(static_cast<int>(state_)));
  }
  return std::exchange(state_, *next);
}

void Round::start(Channel& channel, double divisor, HoldReason reason) {
  // Under a comm hook, an unexpected collective needs an exchange that is no collective itself.
  const bool cannot_catch_up =
      schedule_.policy().has_fixed_layout && !channel.is_apart_from_group();
  const HoldReason shared_reason =
      cannot_catch_up ? HoldReason::kNoHostChannel : schedule_.reason_to_hold();
  if (shared_reason != HoldReason::kNone || !allows_launching(reason)) {
    handle(RoundEvent::kStartHolding);
  } else {
    const bool is_free = reason == HoldReason::kNone && !schedule_.launches_only_at_ticks();
    handle(is_free ? RoundEvent::kStartLaunching : RoundEvent::kStartPaused);
  }
  channel_ = &channel;
  divisor_ = divisor;
  const bool is_own_reason_first = reason == HoldReason::kInnerBackward ||
                                   reason == HoldReason::kAuxiliaryBackward ||
                                   reason == HoldReason::kNoBackward;
  hold_reason_ = is_own_reason_first || shared_reason == HoldReason::kNone ? reason : shared_reason;

  pending_.assign(bucket_count(), 0);
  awaited_.assign(schedule_.specs().size(), 0);
  Bits expected;
  for (int parameter : expected_) {
    const int bucket = schedule_.layout().bucket_of(parameter);
    if (bucket < 0) continue;
    ++pending_[bucket];
    ++awaited_[parameter];
    expected.set(parameter);
  }
  // A round that holds its buckets asks at the close, when it knows which gradients it has.
  if (state_ == RoundState::kHolding) return;
  plan_ = schedule_.standing_plan();
  if (!plan_) ask_for_plan(asked_for_.emplace(expected | mover_.with_gradient()));
}

void Round::begin_accumulating(int parameter) {
  const RoundState state = handle(RoundEvent::kGradient);
  if (last_send_at_ == time_.now()) {
    time_.tick_after_sends();
    // If the sends were not expected, a peer may be waiting for more before it asks for the plan.
    if (schedule_.launches_only_at_ticks()) launch_overdue_buckets();
  }
  if (state == RoundState::kWaiting) return;
  note_overlap(parameter);
  const int bucket = schedule_.layout().bucket_of(parameter);
  if (bucket < 0) return;
  // This part is late if the plan came in time. It must be late either way, or the rounding of the
  // sum would depend on timing.
  if (state_ == RoundState::kLaunching && !plan_ && pending_[bucket] == 0) launch_ready_buckets();
  ++pending_[bucket];
}

void Round::end_accumulating(int parameter) {
  const RoundState state = handle(RoundEvent::kGradient);
  arrivals_.push_back(parameter);
  note_ready_at(parameter);
  if (state == RoundState::kWaiting) return;
  if (const int bucket = schedule_.layout().bucket_of(parameter); bucket >= 0) --pending_[bucket];
}

void Round::end_accumulating_rows(int table) {
  with_rows_.set(table);
  if (handle(RoundEvent::kGradient) == RoundState::kWaiting) return;
  --pending_[schedule_.layout().bucket_of(table)];
}

void Round::mark_ready(int parameter) {
  const RoundState state = handle(RoundEvent::kGradient);
  note_ready_at(parameter);
  const int bucket = schedule_.layout().bucket_of(parameter);
  if (state == RoundState::kWaiting || bucket < 0) return;
  if (channel_->is_running()) channel_->progress();
  if (--pending_[bucket] == 0) ++filled_buckets_;
  if (schedule_.specs()[parameter].bytes() >= schedule_.policy().least_bytes_to_pack_on_arrival &&
      divisor_if_final(parameter)) {
    Bits alone;
    alone.set(parameter);
    mover_.pack_divided(bucket, alone, divisor_);
  }
  --awaited_[parameter];
  if (state == RoundState::kLaunching) {
    should_launch_now() ? launch_ready_buckets() : pack_ready_buckets();
  } else if (pending_[bucket] == 0 && bucket >= next_bucket_) {
    mover_.pack_early(bucket);
  }
}

std::optional<double> Round::divisor_if_final(int parameter) const {
  if (!may_pack_on_arrival_ || state_ != RoundState::kLaunching ||
      schedule_.layout().bucket_of(parameter) < next_bucket_ || awaited_[parameter] != 1) {
    return std::nullopt;
  }
  // A plan that was asked for is not consulted, or the answer would depend on when it came.
  const bool will_travel =
      asked_for_ || ((*plan_)[parameter] && plan_->takes_from(channel_->ranks.rank, parameter));
  return will_travel ? std::optional(divisor_) : std::nullopt;
}

// Backward goes on for a while without the plan, which a slower rank may be holding up. The order
// of the buckets and the model's collectives is the same either way, since each of those waits for
// the plan.
bool Round::should_launch_now() {
  if (plan_ || !is_ready_and_due(next_bucket_)) return true;
  // After the last gradient, nothing would launch the buckets before the close.
  if (std::all_of(pending_.begin(), pending_.end(), [](int count) { return count == 0; })) {
    return wait_briefly_for_plan();
  }
  // Equal graphs may communicate in ways that cannot be seen. That is safe if all ranks launch at
  // the same points, so there no launch depends on timing.
  if (schedule_.have_graphs_differed()) return channel_->has_result();
  return filled_buckets_ > 1 && wait_briefly_for_plan();
}

// Returns whether the plan has come. A round waits in vain only once.
bool Round::wait_briefly_for_plan() {
  // Under a static graph all ranks must launch at the same points, however late one of them is.
  if (plan_ || schedule_.has_static_graph()) return true;
  return channel_->wait_for(std::exchange(seconds_to_wait_for_plan_, 0));
}

void Round::launch_ready_buckets() {
  while (is_ready_and_due(next_bucket_)) launch_until(next_bucket_ + 1);
}

// These are the buckets that would launch now if the plan had come.
void Round::pack_ready_buckets() {
  while (is_ready_and_due(next_bucket_to_pack_)) {
    mover_.pack_divided(next_bucket_to_pack_++, *asked_for_, divisor_);
  }
}

void Round::note_ready_at(int parameter) {
  if (time_.now() == 0) return;
  ready_at_.resize(schedule_.specs().size());
  ready_at_[parameter] = time_.now();
}

// One operator computes the gradients of a layer's weight and bias, so nothing lies between them.
void Round::note_overlap(int parameter) {
  if (overlapped_buckets_ == next_bucket_) return;
  const std::vector<GradientSpec>& specs = schedule_.specs();
  const int previous = arrivals_.empty() ? parameter : arrivals_.back();
  const bool is_same_layer = previous != parameter && specs[parameter].layer != 0 &&
                             specs[parameter].layer == specs[previous].layer;
  if (!is_same_layer) overlapped_buckets_ = next_bucket_;
}

void Round::before_collective() {
  // What a forced bucket lacks is repaired, and a comm hook's bucket cannot be.
  const bool catches_up =
      schedule_.policy().has_fixed_layout && !schedule_.clock().expects_collectives();
  const RoundState state = handle(catches_up ? RoundEvent::kCatchUp : RoundEvent::kCollective);
  time_.tick_for_whole_group();
  if (state != RoundState::kLaunching && state != RoundState::kPaused) return;
  agreed_plan();  // The collective may block this thread, and peers may need its part of the plan.
  if (!catches_up) return launch_overdue_buckets();
  hold_reason_ = HoldReason::kCommHook;
  launch_until(channel_->greatest(next_bucket_));
}

void Round::before_subgroup_collective(const Subgroup& subgroup) {
  handle(RoundEvent::kCollective);
  time_.tick_for(subgroup);
  take_plan_before_blocking();
  launch_overdue_buckets();
}

void Round::before_send_or_receive(const Subgroup& pair) {
  handle(schedule_.policy().uses_process_group ? RoundEvent::kOtherCommunication
                                               : RoundEvent::kCollective);
  time_.note_send_or_receive(pair);
  last_send_at_ = time_.now();
  take_plan_before_blocking();
}

void Round::before_other_communication() {
  const bool is_harmless = !schedule_.policy().uses_process_group || schedule_.has_static_graph();
  const RoundState state =
      handle(is_harmless ? RoundEvent::kCollective : RoundEvent::kOtherCommunication);
  take_plan_before_blocking();
  // They may have lacked the plan.
  if (state == RoundState::kLaunching && plan_) launch_ready_buckets();
  if (state != state_) hold_reason_ = HoldReason::kOtherCommunication;
  ++other_communications_;
}

// The model's call may block this thread, and peers may need its part of the plan.
void Round::take_plan_before_blocking() {
  const bool has_asked = state_ == RoundState::kLaunching || state_ == RoundState::kPaused;
  if (has_asked && wait_briefly_for_plan()) agreed_plan();
}

// The time has just advanced. These go ready or not, since a peer may have launched them by now.
void Round::launch_overdue_buckets() {
  const bool may_launch = state_ == RoundState::kLaunching || state_ == RoundState::kPaused;
  while (may_launch && schedule_.policy().uses_process_group && next_bucket_ < bucket_count() &&
         schedule_.clock().position(next_bucket_) < time_.now()) {
    launch_until(next_bucket_ + 1);
  }
}

bool Round::is_ready_and_due(int bucket) const {
  if (bucket >= bucket_count() || pending_[bucket] != 0) return false;
  return !schedule_.policy().uses_process_group ||
         schedule_.clock().position(bucket) <= time_.now();
}

void Round::launch_until(int end) {
  for (; next_bucket_ < end; ++next_bucket_) mover_.launch(next_bucket_, agreed_plan(), divisor_);
}

void Round::ask_for_plan(const Bits& wanted) {
  channel_->start(Topic::kPlan, schedule_.encode_request(wanted, batching_, channel_->ranks));
}

const Plan& Round::agreed_plan() {
  if (!plan_) plan_ = schedule_.standing_plan();
  if (!plan_) {
    if (!channel_->is_running()) ask_for_plan(mover_.with_gradient());
    plan_ = schedule_.plan_for_requests(channel_->finish());
  }
  return *plan_;
}

}  // namespace flexreduce
