// One synchronising backward on one rank: when buckets launch, and what is agreed at its close.
//
// A round is told what to wait for, but it is exact whatever it was told. Every bucket launches
// once, with the same plan on every rank. Collectives go in order, and the close repairs the rest.
#pragma once

#include <optional>

#include "schedule/fault.h"
#include "schedule/schedule.h"

namespace flexreduce {

// Does to the gradients what a round decides. The reducer's moves tensors, and the tests' moves
// numbers.
class GradientMover {
 public:
  virtual ~GradientMover() = default;

  // The parameters that have a dense gradient now.
  virtual Bits holding() = 0;
  // Whether someone else has issued a collective since the round opened.
  virtual bool has_seen_foreign() = 0;
  // Moves a bucket's gradients into their slots without sending them, to save memory.
  virtual void pack_early(int bucket) = 0;
  // Sends a bucket's planned slots. What reaches them afterwards is left over.
  virtual void launch(int bucket, const Plan& plan) = 0;
  // Fills in the sets, and the flag for new parameters. Returns a reason to raise, if it finds one.
  virtual std::optional<std::string> account(Summary& summary) = 0;
  // Does this rank's share of the launched work, which its peers may be waiting for.
  virtual void drain() = 0;
  // Waits for the launched buckets, and makes the means in these slots the gradients.
  virtual void publish(const Bits& sent) = 0;
  // Agrees on new and changed parameters, and returns all items. Throws on every rank or on none.
  virtual std::vector<Item> agree_on_new_parameters() = 0;
  // Adds the mean of what was left over.
  virtual void repair(const Bits& dense, const Bits& sparse) = 0;
};

enum class Pace {
  kLaunch,     // A bucket launches when it and all before it are settled.
  kPackEarly,  // Buckets launch at close, but are filled as they settle.
  kWait,       // Nothing is touched before the close.
};

// What a round did, for the statistics.
struct Outcome {
  Summary mine;
  Summary merged;
  Bits slotted;
  Bits travelled;
  Bits repaired;
  std::vector<int> marks;
  int buckets = 0;        // Those in which something travelled.
  int early_buckets = 0;  // Those of them that launched before the close.
};

class Round {
 public:
  Round(Schedule& schedule, GradientMover& mover) : schedule_(schedule), mover_(mover) {}

  // `awaited` names a parameter once for each `settle` that is to come for it. With Pace::kLaunch,
  // `channel` must be there. `foreign_is_safe` promises equal graphs on all ranks.
  void open(const std::vector<int>& awaited, Pace pace, bool foreign_is_safe, Channel* channel);
  void settle(int parameter);

  // These bracket an accumulation, during which the parameter's bucket must not launch.
  void begin_mark(int parameter);
  void end_mark(int parameter);

  bool has_launched() const { return next_bucket_ > 0; }

  // `flags` are the Summary flags that only the caller knows. Any rank's error is thrown on
  // every rank, after the sent gradients are published and before the rest are repaired.
  Outcome close(Channel& channel, uint8_t flags, std::optional<Fault> error);

 private:
  void launch_settled();
  void ask_for(const Bits& wanted);
  const Plan& agreed_plan();
  std::vector<int> last_arrivals() const;
  void count_traffic(Outcome& outcome, int first_bucket_at_close) const;
  void raise_any_error(const Summary& mine, const Summary& merged,
                       const std::optional<Fault>& error);

  Schedule& schedule_;
  GradientMover& mover_;
  Channel* channel_ = nullptr;
  Pace pace_ = Pace::kWait;
  bool foreign_is_safe_ = false;
  std::vector<int> unsettled_;  // By bucket.
  int next_bucket_ = 0;
  std::optional<Plan> plan_;
  bool is_agreeing_ = false;
  std::vector<int> arrivals_;
};

}  // namespace flexreduce
