#include "schedule/round.h"

namespace flexreduce {
namespace {

uint32_t hash_of(const std::vector<int>& arrivals) {
  uint32_t hash = 2166136261;
  for (int parameter : arrivals) hash = (hash ^ static_cast<uint32_t>(parameter)) * 16777619;
  return hash;
}

}  // namespace

void Round::open(const std::vector<int>& awaited, Pace pace, bool foreign_is_safe,
                 Channel* channel) {
  pace_ = pace;
  foreign_is_safe_ = foreign_is_safe;
  channel_ = channel;
  unsettled_.assign(schedule_.layout().buckets().size(), 0);
  Bits expected;
  for (int parameter : awaited) {
    const int bucket = schedule_.layout().bucket_of(parameter);
    if (bucket < 0) continue;
    ++unsettled_[bucket];
    expected.set(parameter);
  }
  // A round that launches at close asks then, when it knows what it has.
  if (pace_ != Pace::kLaunch) return;
  plan_ = schedule_.standing_plan();
  if (!plan_) ask_for(expected | mover_.holding());
}

void Round::ask_for(const Bits& wanted) {
  channel_->start(Topic::kPlan, wanted.bytes());
  is_agreeing_ = true;
}

void Round::begin_mark(int parameter) {
  const int bucket = schedule_.layout().bucket_of(parameter);
  if (bucket >= 0 && pace_ != Pace::kWait) ++unsettled_[bucket];
}

void Round::end_mark(int parameter) {
  arrivals_.push_back(parameter);
  const int bucket = schedule_.layout().bucket_of(parameter);
  if (bucket >= 0 && pace_ != Pace::kWait) --unsettled_[bucket];
}

void Round::settle(int parameter) {
  const int bucket = schedule_.layout().bucket_of(parameter);
  if (bucket < 0 || pace_ == Pace::kWait) return;
  if (is_agreeing_) channel_->progress();
  if (--unsettled_[bucket] > 0) return;
  if (pace_ == Pace::kLaunch && !foreign_is_safe_ && mover_.has_seen_foreign())
    pace_ = Pace::kPackEarly;
  if (pace_ == Pace::kLaunch) {
    launch_settled();
  } else if (bucket >= next_bucket_) {
    mover_.pack_early(bucket);
  }
}

void Round::launch_settled() {
  while (next_bucket_ < static_cast<int>(unsettled_.size()) && unsettled_[next_bucket_] == 0) {
    mover_.launch(next_bucket_, agreed_plan());
    ++next_bucket_;
  }
}

const Plan& Round::agreed_plan() {
  if (!plan_ && !is_agreeing_) plan_ = schedule_.standing_plan();
  if (!plan_) {
    if (!is_agreeing_) ask_for(mover_.holding());
    is_agreeing_ = false;
    plan_ = schedule_.plan_for(Bits(channel_->finish()));
  }
  return *plan_;
}

std::vector<int> Round::last_arrivals() const {
  std::vector<int> last;
  std::vector<bool> seen(schedule_.items().size());
  for (auto parameter = arrivals_.rbegin(); parameter != arrivals_.rend(); ++parameter) {
    if (!seen[*parameter]) last.push_back(*parameter);
    seen[*parameter] = true;
  }
  return {last.rbegin(), last.rend()};
}

Outcome Round::close(Channel& channel, uint8_t flags, std::optional<Fault> error) {
  channel_ = &channel;
  Outcome outcome;
  Summary& mine = outcome.mine;
  Summary& merged = outcome.merged;
  mine.flags = flags;
  mine.set_if(Summary::kForeign, mover_.has_seen_foreign());

  const int first_bucket_at_close = next_bucket_;
  agreed_plan();
  unsettled_.assign(schedule_.layout().buckets().size(), 0);
  launch_settled();

  const std::optional<std::string> refusal = mover_.account(mine);
  if (refusal && !error) error.emplace(Fault::kRefused, *refusal);
  mine.set_if(Summary::kError, error.has_value());
  mine.set_if(Summary::kReorder, !error && schedule_.observe_arrivals(last_arrivals()));
  mine.set_graph(hash_of(arrivals_));

  size_t parameters = schedule_.items().size();
  channel.start(Topic::kClose, mine.encode(parameters));
  mover_.drain();
  merged = Summary::decode(channel.finish(), parameters);
  mover_.publish(merged.sent);
  raise_any_error(mine, merged, error);
  count_traffic(outcome, first_bucket_at_close);

  if (merged.has(Summary::kNewParameters)) {
    schedule_.set_items(mover_.agree_on_new_parameters());
    parameters = schedule_.items().size();
    mover_.account(mine);
    merged = Summary::decode(channel.exchange(Topic::kDetail, mine.encode(parameters)), parameters);
  }

  // Where some rank's gradient is dense, the sparse ones join it.
  const Bits dense = merged.sent | merged.leftover;
  outcome.repaired = merged.leftover | (merged.sparse & dense);
  if (outcome.repaired.any() || merged.sparse.any()) {
    mover_.repair(outcome.repaired, merged.sparse - dense);
  }
  schedule_.learn(merged, dense, mine.has(Summary::kReorder), channel);
  return outcome;
}

void Round::count_traffic(Outcome& outcome, int first_bucket_at_close) const {
  const Layout& layout = schedule_.layout();
  outcome.slotted = layout.slotted();
  outcome.travelled = schedule_.policy().skips_missing ? outcome.merged.sent : *plan_;
  outcome.marks = arrivals_;
  const auto travelled = [&outcome](int parameter) { return outcome.travelled[parameter]; };
  for (int bucket = 0; bucket < static_cast<int>(layout.buckets().size()); ++bucket) {
    const std::vector<int>& parameters = layout.buckets()[bucket].parameters;
    if (std::none_of(parameters.begin(), parameters.end(), travelled)) continue;
    ++outcome.buckets;
    outcome.early_buckets += bucket < first_bucket_at_close;
  }
}

void Round::raise_any_error(const Summary& mine, const Summary& merged,
                            const std::optional<Fault>& error) {
  if (merged.has(Summary::kError)) {
    std::optional<Bytes> text;
    if (error) text = static_cast<char>(error->kind) + Bytes(error->what());
    text = channel_->from_lowest_rank(text);
    throw Fault(static_cast<Fault::Kind>(text->front()), text->substr(1));
  }
  if (merged.has(Summary::kFresh) && merged.has(Summary::kRepeat)) {
    std::optional<Bytes> name;
    if (mine.has(Summary::kRepeat)) name = channel_->ranks.my_name();
    throw Fault(Fault::kRefused,
                *channel_->from_lowest_rank(name) +
                    " ran a second backward through one forward, while other ranks had gone on to "
                    "a new forward. A repeated backward synchronises too, so put one that only "
                    "some ranks run under no_sync(), then call sync_gradients() on all");
  }
}

}  // namespace flexreduce
