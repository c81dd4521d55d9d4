// One synchronising backward on one rank: when buckets launch, and what is agreed at its close.
//
// A round is told which gradients to expect, but it is exact whatever it was told. Every bucket
// launches once, in order, with the same plan on every rank, and the close repairs the rest.
// round_state.h has its states and their transitions. A `parameter` or a `table` here is an index,
// as gradients/registry.h defines it.
#pragma once

#include <optional>

#include "schedule/fault.h"
#include "schedule/round_state.h"
#include "schedule/schedule.h"

namespace flexreduce {

// A peer may be waiting, before its own backward, for something that this rank's backward sends. So
// a backward that has waited this long for its turn or its plan goes on, and gets it later.
constexpr double kSecondsToWaitInBackward = 2;

// Does to the gradients what a round decides. `TensorMover` implements it with tensors, and the C++
// tests with integers.
class GradientMover {
 public:
  virtual ~GradientMover() = default;

  // The parameters that have a dense gradient now, unless it is known to be zero in most rows.
  virtual Bits with_gradient() = 0;
  // The parameters that have left the module, and have no gradient.
  virtual Bits removed() = 0;
  // Moves a bucket's gradients into their slots without sending them, to save memory.
  virtual void pack_early(int bucket) = 0;
  // Divides and packs those of a bucket's gradients that are sure to travel. If that leaves nothing
  // for the launch to pack, its collective waits for this pack and not for any later computation.
  virtual void pack_divided(int bucket, const Bits& sure_to_travel, double divisor) = 0;
  // Sends a bucket's planned slots. What reaches them afterwards is left over.
  virtual void launch(int bucket, const Plan& plan, double divisor) = 0;
  // Fills in the sets, and the flag for new parameters. Returns a reason to raise, if it finds one.
  virtual std::optional<std::string> fill_close_message(CloseMessage& message) = 0;
  // Does this rank's share of the launched work, which its peers may be waiting for.
  virtual void do_own_share() = 0;
  // Waits for the launched buckets, and makes the means in these slots the gradients.
  virtual void publish(const Bits& slots) = 0;
  // Agrees on new and changed parameters, and returns all specs. Throws on every rank or on none.
  virtual std::vector<GradientSpec> agree_on_new_parameters() = 0;
  // The rows of a table that this rank has looked up.
  virtual Bits rows_looked_up(int table) = 0;
  // Adds the mean of what was left over of these tables, which is zero in all other rows.
  virtual void sum_rows(const Rows& rows, double divisor) = 0;
  // Adds the mean of what was left over.
  virtual void repair(const Bits& dense, const Bits& sparse, double divisor, Batching batching) = 0;
};

// What a round did, for the statistics.
struct Outcome {
  CloseMessage mine;
  CloseMessage merged;  // `sent` and `leftover` have only the experts of this rank's groups.
  Bits slotted;
  Bits travelled;
  Bits repaired;
  Rows rows;               // Those that travelled.
  std::vector<int> marks;  // An index for each accumulation.
  int buckets = 0;         // Those in which something travelled.
  int early_buckets = 0;   // Those of them that launched while gradients were still to be computed.
};

class Round {
 public:
  // `batching` is this rank's wish. Gradients travel alone if any rank wants that.
  Round(Schedule& schedule, GradientMover& mover, RoundKind kind,
        Batching batching = Batching::kTogether)
      : schedule_(schedule), mover_(mover), kind_(kind), batching_(batching) {}

  // Names a parameter once for each call of `mark_ready` that is to come for it.
  void expect(std::vector<int> parameters) { expected_ = std::move(parameters); }

  // All ranks know that this round is the group's next. `reason` is the caller's own for holding
  // buckets, if it has one. A bucket whose gradients came before this launches only when forced.
  void start(Channel& channel, double divisor, HoldReason reason);
  // These bracket an accumulation, during which the parameter's bucket is not ready.
  void begin_accumulating(int parameter);
  void end_accumulating(int parameter);
  // In place of that, for the gradient of a split table's lookup, which no bucket waits for.
  void end_accumulating_rows(int table);
  void mark_ready(int parameter);
  // No hook of the user's can see a gradient, so it may be divided before its bucket is ready.
  void allow_packing_on_arrival() { may_pack_on_arrival_ = true; }
  // For a gradient whose `mark_ready` is still to come. Returns the divisor if that is the last one
  // for the parameter, and the gradient is sure to travel and may be packed at once.
  std::optional<double> divisor_if_final(int parameter) const;
  // The model is about to issue a collective of its own, on a group that holds all our ranks.
  void before_collective();
  // The same, on a group that leaves some of our ranks out. It and the next need `times_subgroups`.
  void before_subgroup_collective(const Subgroup& subgroup);
  // The model is about to send to one of our ranks, or to receive from one.
  void before_send_or_receive(const Subgroup& pair);
  // The model is about to communicate in a way that gives the ranks no shared time.
  void before_other_communication();
  // `flags` are the CloseMessage flags that only the caller knows, and `failure` is there if this
  // rank's backward raised. Any rank's error is thrown on every rank, before anything is repaired.
  Outcome close(uint16_t flags, const std::optional<Fault>& failure);
  void cancel() { handle(RoundEvent::kCancel); }

  RoundKind kind() const { return kind_; }
  RoundState state() const { return state_; }
  HoldReason hold_reason() const { return hold_reason_; }
  const RoundTime& time() const { return time_; }
  uint32_t collectives() const { return time_.whole_group_collectives(); }

 private:
  // Takes the table's transition, and returns the state before it.
  RoundState handle(RoundEvent event);
  int bucket_count() const { return static_cast<int>(schedule_.layout().buckets().size()); }
  bool is_ready_and_due(int bucket) const;
  void pack_ready_buckets();
  bool should_launch_now();
  void launch_ready_buckets();
  void launch_until(int end);
  void launch_overdue_buckets();
  void take_plan_before_blocking();
  void note_ready_at(int parameter);
  void note_overlap(int parameter);
  void ask_for_plan(const Bits& wanted);
  bool wait_briefly_for_plan();
  const Plan& agreed_plan();

  CloseMessage begin_close_message(uint16_t flags, bool has_failed) const;
  Bytes encode(const CloseMessage& message) const;
  void check_collectives_match(const CloseMessage& mine, const CloseMessage& merged) const;
  std::vector<int> last_arrivals() const;
  void count_traffic(Outcome& outcome) const;
  void raise_any_error(const CloseMessage& merged, const std::optional<Fault>& error);
  Rows agree_on_rows(const Bits& tables);
  void repair_and_learn(Outcome& outcome, const Bits& removed);

  Schedule& schedule_;
  GradientMover& mover_;
  const RoundKind kind_;
  const Batching batching_;
  RoundState state_ = RoundState::kWaiting;
  std::vector<int> expected_;
  bool may_pack_on_arrival_ = false;

  // These are set when the round starts.
  Channel* channel_ = nullptr;
  double divisor_ = 0;
  HoldReason hold_reason_ = HoldReason::kNone;
  std::vector<int> pending_;  // By bucket, the gradients that it is waiting for.
  std::vector<int> awaited_;  // The same by parameter.
  // What this rank has asked the plan to hold, if it asked at once.
  std::optional<Bits> asked_for_;

  int filled_buckets_ = 0;  // Those whose last expected gradient has come.
  int next_bucket_ = 0;
  int next_bucket_to_pack_ = 0;  // While the plan is awaited.
  int overlapped_buckets_ = 0;   // Those that had launched when the latest gradient was computed.
  std::optional<Plan> plan_;
  double seconds_to_wait_for_plan_ = kSecondsToWaitInBackward;
  std::vector<int> arrivals_;
  Bits with_rows_;  // The tables to which a lookup has given a gradient.
  RoundTime time_;
  std::optional<Time> last_send_at_;  // Or receive.
  uint32_t other_communications_ = 0;
  std::vector<Time> ready_at_;  // By parameter, when it last arrived.
};

}  // namespace flexreduce
