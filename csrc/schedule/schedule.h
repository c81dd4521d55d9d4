// What the ranks carry from round to round. Apart from the arrival order, which is only ever a
// proposal, it changes on merged messages alone, so it is the same on every rank.
#pragma once

#include <optional>

#include "schedule/arrival_order.h"
#include "schedule/channel.h"
#include "schedule/layout.h"
#include "schedule/summary.h"

namespace flexreduce {

struct Policy {
  BucketSizes sizes;
  // The transport itself skips slots that no rank has, so there is no plan to agree on.
  bool skips_missing = false;
  // Buckets go whole, and after the first round are only ever added: comm hooks keep state by them.
  bool is_fixed = false;
};

// The slots that travel in a round.
using Plan = Bits;

class Schedule {
 public:
  // Parameters are expected in reverse order until a round shows better.
  Schedule(std::vector<Item> items, const Bits& slotted, Policy policy);

  // Every rank must call these at the same point between rounds.
  void set_policy(Policy policy);
  void set_items(std::vector<Item> items);

  const Policy& policy() const { return policy_; }
  const Layout& layout() const { return layout_; }
  const std::vector<Item>& items() const { return items_; }
  int64_t layout_version() const { return layout_version_; }
  int64_t completed_rounds() const { return completed_rounds_; }
  bool has_seen_foreign() const { return has_seen_foreign_; }
  bool graphs_have_differed() const { return graphs_have_differed_; }

  // The plan, if it is known without asking the other ranks.
  std::optional<Plan> standing_plan() const;
  // The plan that sends at least these slots.
  Plan plan_for(const Bits& wanted) const;

  // Takes in this rank's arrivals, and says whether to ask for a new layout.
  bool observe_arrivals(const std::vector<int>& arrivals);
  // Takes in a round that succeeded. `dense` is every dense gradient that any rank had.
  void learn(const Summary& merged, const Bits& dense, bool proposed_order, Channel& channel);

 private:
  Layout lay_out(const std::vector<int>& order, const Bits& slotted) const;
  void adopt(Layout layout);

  std::vector<Item> items_;
  Policy policy_;
  std::vector<int> agreed_order_;
  ArrivalOrder arrival_order_;
  Layout layout_;
  int64_t layout_version_ = 0;
  int64_t completed_rounds_ = 0;
  bool has_seen_foreign_ = false;
  bool graphs_have_differed_ = false;

  int64_t next_reorder_round_ = 0;
  int64_t reorder_pause_ = 1;
  Bits last_dense_;
  int equal_rounds_ = 0;
  int equal_rounds_needed_ = 2;
};

}  // namespace flexreduce
