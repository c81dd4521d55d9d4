// The close of a round: the last buckets, the close message, errors and the repair.
#include "schedule/round.h"

namespace flexreduce {
namespace {

uint32_t hash_of(const std::vector<int>& arrivals) {
  uint32_t hash = 2166136261;
  for (int parameter : arrivals) hash = (hash ^ static_cast<uint32_t>(parameter)) * 16777619;
  return hash;
}

}  // namespace

Outcome Round::close(uint16_t flags, const std::optional<Fault>& failure) {
  handle(RoundEvent::kClose);
  const size_t parameters = schedule_.specs().size();
  Outcome outcome;
  CloseMessage& mine = outcome.mine;
  CloseMessage& merged = outcome.merged;
  mine = begin_close_message(flags, failure.has_value());
  agreed_plan();

  // After a failure, peers may be inside one of the model's collectives, and a bucket's all-reduce
  // would be matched with it. So on Gloo a failed rank launches only after the close message. A
  // comm hook can block peers before that message, so then all ranks first compare their counts of
  // collectives.
  const Policy& policy = schedule_.policy();
  if (policy.has_fixed_layout && schedule_.reason_to_hold() != HoldReason::kNone) {
    const Bytes counts = channel_->exchange(Topic::kClose, encode(mine));
    check_collectives_match(mine, CloseMessage::decode(counts, parameters));
  }
  const bool launches_last =
      failure && policy.can_close_before_launching && channel_->is_apart_from_group();
  if (!launches_last) launch_until(bucket_count());

  std::optional<Fault> error = failure;
  const std::optional<std::string> refusal = mover_.fill_close_message(mine);
  mine.experts_sent = schedule_.experts().encode(mine.sent);
  mine.experts_leftover = schedule_.experts().encode(mine.leftover);
  if (schedule_.wants_holders_at_close()) {
    mine.holders = schedule_.encode_holders(mine.sent | mine.leftover, channel_->ranks);
  }
  if (refusal && !error) error.emplace(Fault::kRefused, *refusal);
  mine.set_if(CloseMessage::kError, error.has_value());
  // A comm hook gets whole buckets, so a restarted job repeats its bits only on the first layout.
  const bool keeps_layout = policy.has_fixed_layout && mine.has(CloseMessage::kDeterministic);
  mine.set_if(CloseMessage::kReorder,
              !error && !keeps_layout && schedule_.observe_arrivals(last_arrivals()));
  const Bits removed = mover_.removed();
  mine.set_if(CloseMessage::kRemovedParameters, schedule_.has_news_of(removed));

  channel_->start(Topic::kClose, encode(mine));
  if (!launches_last) mover_.do_own_share();
  merged = CloseMessage::decode(channel_->finish(), parameters);
  check_collectives_match(mine, merged);
  merged.set_if(CloseMessage::kOtherCommunication, merged.checksums.of_times != 0);
  if (launches_last) {
    launch_until(bucket_count());
    mover_.do_own_share();
  }
  const Bits sent = schedule_.experts().in_own_groups(merged.sent, merged.experts_sent);
  mover_.publish(failure || kind_ == RoundKind::kJoined ? Bits() : sent);
  // A retry should not meet the same collective unprepared, so a failed round teaches this too.
  schedule_.learn_collectives(merged);
  raise_any_error(merged, error);
  count_traffic(outcome);
  repair_and_learn(outcome, removed);
  return outcome;
}

Bytes Round::encode(const CloseMessage& message) const {
  return message.encode(schedule_.specs().size(), channel_->ranks.rank);
}

CloseMessage Round::begin_close_message(uint16_t flags, bool has_failed) const {
  CloseMessage message;
  message.flags = flags;
  message.set_if(CloseMessage::kBackward, kind_ == RoundKind::kBackward);
  message.set_if(CloseMessage::kRepeat, kind_ == RoundKind::kRepeat);
  message.set_if(CloseMessage::kAuxiliary, kind_ == RoundKind::kAuxiliary);
  message.set_if(CloseMessage::kDeterministic, batching_ == Batching::kEachAlone);
  message.accumulated = with_rows_;
  for (int parameter : arrivals_) message.accumulated.set(parameter);
  // A rank that learns of its round only in an inner backward cannot launch by the time.
  const bool missed_collectives = hold_reason_ == HoldReason::kInnerBackward && time_.now() > 0;
  message.set_if(CloseMessage::kOtherCommunication,
                 other_communications_ > 0 || missed_collectives);
  message.least_graph_hash = message.greatest_graph_hash = hash_of(arrivals_);
  message.set_if(CloseMessage::kTicks, time_.now() > 0);
  message.set_if(CloseMessage::kSends, last_send_at_.has_value());
  message.collectives = message.fewest_collectives = collectives();
  if (has_failed) message.collectives_before_failure = collectives();
  message.checksums = time_.checksums();
  if (time_.now() > 0) message.ready_at.resize(bucket_count());
  for (size_t parameter = 0; parameter < ready_at_.size(); ++parameter) {
    const int bucket = schedule_.layout().bucket_of(static_cast<int>(parameter));
    if (bucket < 0) continue;
    message.ready_at[bucket] = std::max(message.ready_at[bucket], ready_at_[parameter]);
  }
  return message;
}

void Round::check_collectives_match(const CloseMessage& mine, const CloseMessage& merged) const {
  const auto has_left_one_unmatched = [&merged](const CloseMessage& message) {
    const bool has_failed = message.collectives_before_failure != UINT32_MAX;
    return message.collectives_before_failure < merged.collectives ||
           (has_failed && merged.checksums.of_counts != 0);
  };
  if (!has_left_one_unmatched(merged)) return;
  throw Fault::collective_left_unmatched(channel_->lowest_rank_where(has_left_one_unmatched(mine)));
}

std::vector<int> Round::last_arrivals() const {
  std::vector<int> last;
  std::vector<bool> seen(schedule_.specs().size());
  // The dense part of a table that is only being tried says nothing of where its slot belongs.
  (with_rows_ - schedule_.embedding_rows().split()).for_each([&](int table) {
    seen[table] = true;
  });
  for (auto parameter = arrivals_.rbegin(); parameter != arrivals_.rend(); ++parameter) {
    if (!seen[*parameter]) last.push_back(*parameter);
    seen[*parameter] = true;
  }
  return {last.rbegin(), last.rend()};
}

void Round::raise_any_error(const CloseMessage& merged, const std::optional<Fault>& error) {
  if (merged.has(CloseMessage::kError)) throw *channel_->fault_of_lowest_rank(error);
  if (!merged.has(CloseMessage::kBackward)) return;
  if (merged.has(CloseMessage::kRepeat)) {
    throw Fault(Fault::kRefused,
                channel_->lowest_rank_where(kind_ == RoundKind::kRepeat) +
                    " ran a second backward through one forward, while other ranks had gone on to "
                    "a new forward. A repeated backward synchronises too, so put one that only "
                    "some ranks run under no_sync(), then call sync_gradients() on all. A backward "
                    "from a constant zero counts as the first");
  }
  if (merged.has(CloseMessage::kAuxiliary)) {
    throw Fault(Fault::kRefused,
                channel_->lowest_rank_where(kind_ == RoundKind::kAuxiliary) +
                    " ran a backward outside the wrapper that reached only parameters which the "
                    "step had not used, while other ranks had gone on to a new forward. Such a "
                    "backward synchronises, so run it on every rank, or call sync_gradients() in "
                    "its place. To keep it local, use no_sync(), or list its parameters in the "
                    "module's _ddp_params_and_buffers_to_ignore before wrapping");
  }
}

void Round::count_traffic(Outcome& outcome) const {
  const Layout& layout = schedule_.layout();
  outcome.slotted = layout.slotted();
  outcome.travelled = schedule_.policy().skips_missing ? outcome.merged.sent : plan_->slots();
  outcome.marks = arrivals_;
  with_rows_.for_each([&](int table) {
    if (!std::count(arrivals_.begin(), arrivals_.end(), table)) outcome.marks.push_back(table);
  });
  const auto travelled = [&outcome](int parameter) { return outcome.travelled[parameter]; };
  for (int bucket = 0; bucket < bucket_count(); ++bucket) {
    const std::vector<int>& parameters = layout.buckets()[bucket].parameters;
    if (std::none_of(parameters.begin(), parameters.end(), travelled)) continue;
    ++outcome.buckets;
    outcome.early_buckets += bucket < overlapped_buckets_;
  }
}

Rows Round::agree_on_rows(const Bits& tables) {
  Rows rows;
  if (!tables.any()) return rows;
  Bytes message;
  tables.for_each([&](int table) {
    message += mover_.rows_looked_up(table).padded(schedule_.specs()[table].rows);
  });
  message = channel_->exchange(Topic::kDetail, std::move(message));
  size_t start = 0;
  tables.for_each([&](int table) {
    const size_t width = (schedule_.specs()[table].rows + 7) / 8;
    rows[table] = Bits(std::string_view(message).substr(start, width));
    start += width;
  });
  return rows;
}

void Round::repair_and_learn(Outcome& outcome, const Bits& removed) {
  CloseMessage& mine = outcome.mine;
  CloseMessage& merged = outcome.merged;
  const Rows rows = agree_on_rows(merged.looked_up);
  if (merged.has(CloseMessage::kNewParameters)) {
    schedule_.set_specs(mover_.agree_on_new_parameters());
    const size_t parameters = schedule_.specs().size();
    mover_.fill_close_message(mine);
    mine.holders.clear();  // Its sets have the old size.
    merged = CloseMessage::decode(channel_->exchange(Topic::kClose, encode(mine)), parameters);
  }
  const CloseMessage of_all_groups = merged;
  merged.sent = schedule_.experts().in_own_groups(merged.sent, merged.experts_sent);
  merged.leftover = schedule_.experts().in_own_groups(merged.leftover, merged.experts_leftover);

  // Where some rank's gradient is dense, the sparse ones join it.
  const Bits dense = merged.sent | merged.leftover | merged.only_rows;
  outcome.repaired = merged.leftover | (merged.sparse & dense);
  (merged.only_rows - outcome.repaired).for_each([&](int table) {
    outcome.rows[table] = rows.at(table);
  });
  if (!outcome.rows.empty()) mover_.sum_rows(outcome.rows, divisor_);
  if (outcome.repaired.any() || merged.sparse.any()) {
    mover_.repair(
        outcome.repaired, merged.sparse - dense, divisor_,
        merged.has(CloseMessage::kDeterministic) ? Batching::kEachAlone : Batching::kTogether);
  }
  if (merged.has(CloseMessage::kRemovedParameters)) schedule_.drop_slots(removed, *channel_);
  schedule_.learn(of_all_groups, rows, mine.has(CloseMessage::kReorder), *channel_);
}

}  // namespace flexreduce
