// What the ranks carry from round to round. Apart from the arrival order and the removed
// parameters, which are only ever proposals, it changes on merged messages alone, so it is the same
// on every rank.
#pragma once

#include <optional>

#include "schedule/arrival_order.h"
#include "schedule/channel.h"
#include "schedule/collective_clock.h"
#include "schedule/embedding_rows.h"
#include "schedule/experts.h"
#include "schedule/hold_reason.h"
#include "schedule/plan.h"

namespace flexreduce {

struct Policy {
  BucketSizes sizes;
  CallCosts costs;
  std::optional<RowCosts> row_costs;  // Empty if embedding tables always travel whole.
  // A gradient of at least so many bytes is packed as soon as it is ready, and not with its bucket.
  int64_t least_bytes_to_pack_on_arrival = INT64_MAX;
  // The transport itself skips slots that no rank has, so there is no plan to agree on.
  bool skips_missing = false;
  // Buckets go whole, and after the first round are only ever added: comm hooks keep state by them.
  bool has_fixed_layout = false;
  // The first round does not regroup them either, so they match those of a wrapper made later.
  bool keeps_first_layout = false;
  // Buckets are collectives, so all ranks must give them one order with the model's own.
  bool uses_process_group = true;
  // A bucket that one rank has yet to launch cannot keep the others from their close messages. That
  // is not so on a GPU, where anything that synchronises the device waits for the bucket.
  bool can_close_before_launching = false;
};

class Schedule {
 public:
  // Parameters are expected in reverse order until a round shows better.
  Schedule(std::vector<GradientSpec> specs, const Bits& slotted, Policy policy,
           Experts experts = {});

  // Every rank must call these at the same point between rounds.
  void set_policy(Policy policy);
  void set_specs(std::vector<GradientSpec> specs);
  void promise_static_graph() { graphs_ = graphs_ == Graphs::kAny ? Graphs::kPromised : graphs_; }
  // The process group's collectives do not pass through torch's dispatcher.
  void note_python_group() { is_python_group_ = true; }

  const Policy& policy() const { return policy_; }
  const Layout& layout() const { return layout_; }
  const std::vector<GradientSpec>& specs() const { return specs_; }
  int64_t layout_version() const { return layout_version_; }
  const Experts& experts() const { return experts_; }
  const CollectiveClock& clock() const { return clock_; }
  const EmbeddingRows& embedding_rows() const { return embedding_rows_; }
  bool may_split(int table) const {
    return layout_.slotted()[table] && policy_.row_costs &&
           embedding_rows_.may_split(table, specs_[table], *policy_.row_costs);
  }
  // Whether the user has promised equal graphs on all ranks, and no round has shown otherwise.
  bool has_static_graph() const { return graphs_ == Graphs::kPromised; }
  bool have_graphs_differed() const { return graphs_ == Graphs::kHaveDiffered; }
  // Whether every rank is expected to communicate in the same order during backward.
  bool can_order_communication() const {
    return has_static_graph() ||
           !(is_python_group_ || clock_.expects_other_communication() || clock_.expects_sends());
  }
  // Whether communication among only some ranks advances the time. What a collective forces cannot
  // be repaired under a comm hook. A static graph needs no time, since ranks launch at equal
  // points.
  bool times_subgroups() const { return !policy_.has_fixed_layout && !has_static_graph(); }
  // NCCL may be batching sends when they are seen, and a bucket must not join that batch. So beside
  // sends, buckets launch only when the time advances, which it does after them.
  bool launches_only_at_ticks() const {
    return clock_.expects_sends() && policy_.uses_process_group && times_subgroups();
  }
  // Why every rank holds its buckets in the next round, if they do.
  HoldReason reason_to_hold() const;

  // The plan, if it is known without asking the other ranks.
  std::optional<Plan> standing_plan() const;
  // This rank's message for `Holders::decode`.
  Bytes encode_holders(const Bits& held, const Ranks& ranks) const;
  // What a rank asks the plan to hold, and the plan that follows from the merged requests.
  Bytes encode_request(const Bits& wanted, Batching batching, const Ranks& ranks) const;
  Plan plan_for_requests(const Bytes& merged) const;
  // Whether the close message is to say who held what. Equal graphs give no rank a gradient alone.
  bool wants_holders_at_close() const { return policy_.costs.broadcast && did_graphs_differ_; }

  // Takes in this rank's arrivals, and says whether to ask for a new layout.
  bool observe_arrivals(const std::vector<int>& arrivals);
  // Whether the other ranks have yet to hear that these parameters are removed on this one.
  bool has_news_of(const Bits& removed) const;
  // Takes away the slots of the parameters that every rank has removed.
  void drop_slots(const Bits& removed, Channel& channel);
  void learn_collectives(const CloseMessage& merged) { clock_.learn(merged); }
  // Takes in a round that succeeded.
  void learn(const CloseMessage& merged, const Rows& rows, bool proposed_order, Channel& channel);

 private:
  enum class Graphs { kAny, kPromised, kHaveDiffered };

  Layout lay_out(const std::vector<int>& order, const Bits& slotted) const;
  Plan plan_for(const Holders& holders) const;
  void learn_holders(const CloseMessage& merged);
  void learn_tables(const CloseMessage& merged, const Rows& rows);
  bool is_layout_final() const;
  void adopt(Layout layout);

  std::vector<GradientSpec> specs_;
  Policy policy_;
  const Experts experts_;
  std::vector<int> agreed_order_;
  ArrivalOrder arrival_order_;
  Layout layout_;
  int64_t layout_version_ = 0;
  int64_t completed_rounds_ = 0;
  Bits removed_as_reported_;
  CollectiveClock clock_;
  Graphs graphs_ = Graphs::kAny;
  bool is_python_group_ = false;
  bool was_deterministic_ = false;  // The last round, on some rank.

  int64_t next_reorder_round_ = 0;
  int64_t reorder_pause_ = 1;
  EmbeddingRows embedding_rows_;
  bool did_graphs_differ_ = false;  // In the last round.
  Holders last_holders_;
  int equal_rounds_ = 0;
  int equal_rounds_needed_ = 2;
};

}  // namespace flexreduce
