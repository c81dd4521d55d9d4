#include "schedule/schedule.h"

#include <numeric>

namespace flexreduce {
namespace {

constexpr int kMostEqualRoundsNeeded = 64;
// It is prime, so that a model that cycles through a few graphs is not always checked on the same.
constexpr int kRoundsPerReview = 7;
constexpr double kWorthwhileDelay = 0.05;

std::vector<int> only(const std::vector<int>& order, const Bits& kept) {
  std::vector<int> result;
  std::copy_if(order.begin(), order.end(), std::back_inserter(result),
               [&kept](int parameter) { return kept[parameter]; });
  return result;
}

}  // namespace

Schedule::Schedule(std::vector<GradientSpec> specs, const Bits& slotted, Policy policy,
                   Experts experts)
    : specs_(std::move(specs)),
      policy_(std::move(policy)),
      experts_(std::move(experts)),
      agreed_order_(specs_.size()) {
  std::iota(agreed_order_.rbegin(), agreed_order_.rend(), 0);
  arrival_order_.reset(agreed_order_);
  adopt(lay_out(agreed_order_, slotted));
}

void Schedule::set_policy(Policy policy) {
  policy_ = std::move(policy);
  adopt(lay_out(agreed_order_, layout_.slotted()));
}

void Schedule::set_specs(std::vector<GradientSpec> specs) {
  bool slots_fit = true;
  layout_.slotted().for_each([&](int parameter) {
    const GradientSpec &was = specs_[parameter], &is = specs[parameter];
    slots_fit = slots_fit && was.kind == is.kind && was.count == is.count;
  });
  while (agreed_order_.size() < specs.size()) {
    agreed_order_.push_back(static_cast<int>(agreed_order_.size()));
  }
  arrival_order_.reset(agreed_order_);
  specs_ = std::move(specs);
  if (!slots_fit) adopt(lay_out(agreed_order_, layout_.slotted()));
}

HoldReason Schedule::reason_to_hold() const {
  if (completed_rounds_ == 0) return HoldReason::kFirstRound;
  // What a collective forces is summed in two parts, which round differently from the whole.
  if (was_deterministic_ && policy_.uses_process_group && clock_.expects_collectives()) {
    return HoldReason::kDeterministic;
  }
  if (!policy_.uses_process_group || has_static_graph()) return HoldReason::kNone;
  if (is_python_group_) return HoldReason::kPythonGroup;
  if (clock_.expects_other_communication()) return HoldReason::kOtherCommunication;
  // A collective forces buckets that are not ready, and a comm hook's cannot be repaired.
  if (policy_.has_fixed_layout && clock_.expects_collectives()) return HoldReason::kCommHook;
  return HoldReason::kNone;
}

std::optional<Plan> Schedule::standing_plan() const {
  if (policy_.skips_missing || policy_.has_fixed_layout) return Plan(layout_.slotted());
  if (equal_rounds_ >= equal_rounds_needed_ && !was_deterministic_) return plan_for(last_holders_);
  return std::nullopt;
}

Plan Schedule::plan_for(const Holders& holders) const {
  const Bits held = experts_.in_own_groups(holders.held, holders.experts);
  return {layout_, {held, holders.single}, policy_.costs};
}

Bytes Schedule::encode_request(const Bits& wanted, Batching batching, const Ranks& ranks) const {
  return static_cast<char>(batching) + experts_.encode(wanted) + encode_holders(wanted, ranks);
}

Plan Schedule::plan_for_requests(const Bytes& merged) const {
  const size_t length = experts_.encoded_size();
  const Holders holders =
      Holders::decode(merged.substr(1 + length), specs_.size(), merged.substr(1, length));
  if (static_cast<Batching>(merged[0]) == Batching::kTogether) return plan_for(holders);
  const Bits held = experts_.in_own_groups(holders.held, holders.experts);
  return Plan(held & layout_.slotted(), Batching::kEachAlone);
}

Bytes Schedule::encode_holders(const Bits& held, const Ranks& ranks) const {
  return Holders::encode(held, specs_.size(), ranks.rank,
                         policy_.costs.broadcast ? ranks.size() : 1);
}

bool Schedule::observe_arrivals(const std::vector<int>& arrivals) {
  if (is_layout_final()) return false;
  arrival_order_.observe(arrivals);
  if (completed_rounds_ < next_reorder_round_) return false;
  // After the first round any better grouping is adopted. Later ones must cut the delay enough to
  // justify allocating the buckets anew.
  if (completed_rounds_ > 0 && layout_.delay(arrivals) < kWorthwhileDelay) return false;
  if (completed_rounds_ > kRoundsPerReview && completed_rounds_ % kRoundsPerReview) return false;
  const Layout proposed = lay_out(arrival_order_.parameters(), layout_.slotted());
  if (completed_rounds_ == 0) return !proposed.groups_like(layout_);
  return layout_.delay(arrivals) - proposed.delay(arrivals) >= kWorthwhileDelay;
}

bool Schedule::has_news_of(const Bits& removed) const {
  return !policy_.has_fixed_layout && !((removed & layout_.slotted()) == removed_as_reported_);
}

void Schedule::drop_slots(const Bits& removed, Channel& channel) {
  const Bits needed(channel.exchange(Topic::kDetail, (layout_.slotted() - removed).bytes()));
  removed_as_reported_ = removed & needed;
  if (!(needed == layout_.slotted())) adopt(lay_out(agreed_order_, needed));
}

void Schedule::learn_holders(const CloseMessage& merged) {
  Bytes experts = merged.experts_sent;
  merge(Topic::kDetail, experts, merged.experts_leftover);
  Holders holders = Holders::decode(merged.holders, specs_.size(), std::move(experts));
  holders.held = merged.sent | merged.leftover;
  const bool has_same_plan = holders.held == last_holders_.held &&
                             holders.experts == last_holders_.experts &&
                             (holders.single == last_holders_.single ||
                              plan_for(holders).roots() == plan_for(last_holders_).roots());
  last_holders_ = std::move(holders);
  if (has_same_plan) {
    equal_rounds_ = std::min(equal_rounds_ + 1, kMostEqualRoundsNeeded);
    return;
  }
  if (equal_rounds_ >= equal_rounds_needed_) {  // A standing plan was wrong: trust less.
    equal_rounds_needed_ = std::min(2 * equal_rounds_needed_, kMostEqualRoundsNeeded);
  }
  equal_rounds_ = 0;
}

// A split table's slot moves to the front, and that of one that no longer is goes back to the end.
void Schedule::learn_tables(const CloseMessage& merged, const Rows& rows) {
  const Bits before = embedding_rows_.split();
  embedding_rows_.learn(merged, rows, specs_, policy_.row_costs);
  if (embedding_rows_.split() == before) return;
  const Bits first = embedding_rows_.split() - before, last = before - embedding_rows_.split();
  std::stable_sort(agreed_order_.begin(), agreed_order_.end(),
                   [&](int a, int b) { return last[a] - first[a] < last[b] - first[b]; });
  arrival_order_.reset(agreed_order_);
  equal_rounds_ = 0;
  if (!is_layout_final()) adopt(lay_out(agreed_order_, layout_.slotted()));
}

void Schedule::learn(const CloseMessage& merged, const Rows& rows, bool proposed_order,
                     Channel& channel) {
  was_deterministic_ = merged.has(CloseMessage::kDeterministic);
  did_graphs_differ_ = merged.least_graph_hash != merged.greatest_graph_hash;
  if (did_graphs_differ_) graphs_ = Graphs::kHaveDiffered;
  learn_holders(merged);

  const Bits without_slot = last_holders_.held - layout_.slotted();
  if (is_layout_final()) {
    if (without_slot.any()) {
      Layout grown = layout_;
      grown.append(only(agreed_order_, without_slot), specs_, policy_.sizes);
      adopt(std::move(grown));
    }
  } else if (merged.has(CloseMessage::kReorder) || without_slot.any()) {
    std::optional<Bytes> proposal = to_bytes(arrival_order_.parameters());
    if (merged.has(CloseMessage::kReorder)) {
      if (!proposed_order) proposal.reset();
      // Backing off bounds the cost where no order is right.
      next_reorder_round_ = completed_rounds_ + reorder_pause_;
      reorder_pause_ *= 4;
    }
    agreed_order_ = from_bytes<int>(*channel.from_lowest_rank(proposal));
    arrival_order_.reset(agreed_order_);
    adopt(lay_out(agreed_order_, layout_.slotted() | without_slot));
  }
  learn_tables(merged, rows);
  ++completed_rounds_;
}

Layout Schedule::lay_out(const std::vector<int>& order, const Bits& slotted) const {
  Layout layout;
  layout.append(only(order, slotted), specs_, policy_.sizes);
  return layout;
}

bool Schedule::is_layout_final() const {
  return policy_.has_fixed_layout && (completed_rounds_ > 0 || policy_.keeps_first_layout);
}

void Schedule::adopt(Layout layout) {
  layout_ = std::move(layout);
  ++layout_version_;
  clock_.forget_positions();
}

}  // namespace flexreduce
