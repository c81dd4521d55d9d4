// Every event in every state of a round, and the decisions of a turn, with no tensors and no I/O.
#include <functional>
#include <map>
#include <string>

#include "check.h"
#include "schedule/round.h"
#include "schedule/turn.h"

namespace flexreduce {
namespace {

class LoneChannel final : public Channel {
 public:
  LoneChannel() : Channel({0, {0}}) {}

  bool is_apart_from_group() const override { return true; }

 private:
  Bytes end() override { return message_; }
};

// Notes "p" for a pack, "l" for a launch and "!" for publishing, with the bucket's index.
class Recorder final : public GradientMover {
 public:
  Bits with_gradient() override { return {}; }
  Bits removed() override { return {}; }
  void pack_early(int bucket) override { calls += "p" + std::to_string(bucket); }
  void pack_divided(int, const Bits&, double) override {}
  void launch(int bucket, const Plan&, double) override { calls += "l" + std::to_string(bucket); }
  std::optional<std::string> fill_close_message(CloseMessage&) override { return std::nullopt; }
  void do_own_share() override {}
  Bits rows_looked_up(int) override { return {}; }
  void sum_rows(const Rows&, double) override {}
  void publish(const Bits&) override { calls += "!"; }
  std::vector<GradientSpec> agree_on_new_parameters() override { return {}; }
  void repair(const Bits&, const Bits&, double, Batching) override {}

  std::string calls;
};

// Two parameters in a bucket each, with a plan that stands. Parameter 1 is in the first bucket.
struct Fixture {
  explicit Fixture(bool has_comm_hook)
      : schedule({{0, 1, 4}, {0, 1, 4}}, Bits("\3"), policy(has_comm_hook)),
        round(schedule, mover, RoundKind::kBackward) {
    do {
      Round earlier(schedule, mover, RoundKind::kSyncGradients);
      earlier.start(channel, 1, HoldReason::kNoBackward);
      earlier.close(0, std::nullopt);
    } while (!schedule.standing_plan());
    round.expect({0, 1});
  }

  static Policy policy(bool has_comm_hook) {
    Policy policy;
    policy.sizes.capacities = {4};
    policy.has_fixed_layout = has_comm_hook;
    return policy;
  }

  void apply(RoundEvent event) {
    switch (event) {
      case RoundEvent::kStartHolding:
        return round.start(channel, 1, HoldReason::kOtherWrapper);
      case RoundEvent::kStartPaused:
        return round.start(channel, 1, HoldReason::kNewFunction);
      case RoundEvent::kStartLaunching:
        return round.start(channel, 1, HoldReason::kNone);
      case RoundEvent::kGradient:
        round.begin_accumulating(1);
        round.end_accumulating(1);
        return round.mark_ready(1);
      case RoundEvent::kCollective:
      case RoundEvent::kCatchUp:
        return round.before_collective();
      case RoundEvent::kOtherCommunication:
        return round.before_other_communication();
      case RoundEvent::kClose:
        return void(round.close(0, std::nullopt));
      case RoundEvent::kCancel:
        return round.cancel();
    }
  }

  LoneChannel channel;
  Recorder mover;
  Schedule schedule;
  Round round;
};

using State = RoundState;
using Event = RoundEvent;

const std::map<State, std::vector<Event>> kWaysThere = {
    {State::kWaiting, {}},
    {State::kHolding, {Event::kStartHolding}},
    {State::kPaused, {Event::kStartPaused}},
    {State::kLaunching, {Event::kStartLaunching}},
    {State::kEnded, {Event::kStartLaunching, Event::kClose}},
};

// The next state and what is done to the gradients. Any pair that is missing must be refused.
const std::map<std::pair<State, Event>, std::pair<State, std::string>> kAllowed = {
    {{State::kWaiting, Event::kStartHolding}, {State::kHolding, ""}},
    {{State::kWaiting, Event::kStartPaused}, {State::kPaused, ""}},
    {{State::kWaiting, Event::kStartLaunching}, {State::kLaunching, ""}},
    {{State::kWaiting, Event::kGradient}, {State::kWaiting, ""}},
    {{State::kWaiting, Event::kCollective}, {State::kWaiting, ""}},
    {{State::kWaiting, Event::kCatchUp}, {State::kWaiting, ""}},
    {{State::kWaiting, Event::kOtherCommunication}, {State::kWaiting, ""}},
    {{State::kWaiting, Event::kCancel}, {State::kEnded, ""}},

    {{State::kHolding, Event::kGradient}, {State::kHolding, "p0"}},
    {{State::kHolding, Event::kCollective}, {State::kHolding, ""}},
    {{State::kHolding, Event::kCatchUp}, {State::kHolding, ""}},
    {{State::kHolding, Event::kOtherCommunication}, {State::kHolding, ""}},
    {{State::kHolding, Event::kClose}, {State::kEnded, "l0l1!"}},

    {{State::kPaused, Event::kGradient}, {State::kPaused, "p0"}},
    {{State::kPaused, Event::kCollective}, {State::kPaused, "l0l1"}},
    {{State::kPaused, Event::kCatchUp}, {State::kHolding, ""}},
    {{State::kPaused, Event::kOtherCommunication}, {State::kPaused, ""}},
    {{State::kPaused, Event::kClose}, {State::kEnded, "l0l1!"}},

    {{State::kLaunching, Event::kGradient}, {State::kLaunching, "l0"}},
    {{State::kLaunching, Event::kCollective}, {State::kLaunching, "l0l1"}},
    {{State::kLaunching, Event::kCatchUp}, {State::kHolding, ""}},
    {{State::kLaunching, Event::kOtherCommunication}, {State::kPaused, ""}},
    {{State::kLaunching, Event::kClose}, {State::kEnded, "l0l1!"}},
};

void check_pair(State state, Event event) {
  Fixture fixture(/*has_comm_hook=*/event == Event::kCatchUp);
  for (Event earlier : kWaysThere.at(state)) fixture.apply(earlier);
  EXPECT(fixture.round.state() == state);
  fixture.mover.calls.clear();

  bool was_refused = false;
  try {
    fixture.apply(event);
  } catch (const std::logic_error&) {
    was_refused = true;
  }
  const auto allowed = kAllowed.find({state, event});
  EXPECT(was_refused == (allowed == kAllowed.end()));
  const auto expected = was_refused ? std::pair(state, std::string()) : allowed->second;
  EXPECT(std::pair(fixture.round.state(), fixture.mover.calls) == expected);
}

// The result has a "|" after `between_gradients`, and another after the second gradient.
std::string run_round(Fixture& fixture, const std::function<void(Round&)>& between_gradients) {
  Round round(fixture.schedule, fixture.mover, RoundKind::kBackward);
  round.expect({0, 1});
  round.start(fixture.channel, 1, HoldReason::kNone);
  fixture.mover.calls.clear();
  round.mark_ready(1);
  between_gradients(round);
  fixture.mover.calls += "|";
  round.mark_ready(0);
  fixture.mover.calls += "|";
  round.close(0, std::nullopt);
  return fixture.mover.calls;
}

void check_a_bucket_does_not_wait_for_a_smaller_groups_collective() {
  Fixture fixture(false);
  const auto tensor_parallel = [](Round& round) { round.before_subgroup_collective({1, true, 0}); };
  run_round(fixture, tensor_parallel);
  EXPECT(run_round(fixture, tensor_parallel) == "l0|l1|!");
}

void check_positions_are_learned_and_forgotten() {
  Fixture fixture(false);
  const auto step = [&](bool has_collective) {
    return run_round(fixture, [&](Round& round) {
      if (has_collective) round.before_collective();
    });
  };
  EXPECT(step(true) == "l0l1||!");  // Unexpected, so it forces the second bucket.
  EXPECT(step(true) == "|l0l1|!");  // The last bucket to be ready before it now goes after it.
  EXPECT(step(false) == "||l0l1!");
  for (int round = 0; round < 32; ++round) step(false);
  EXPECT(step(false) == "l0|l1|!");
}

TurnDecision decide_between(const TurnRequest& one, const TurnRequest& other) {
  Bytes merged = one.encode();
  merge(Topic::kTurn, merged, other.encode());
  return decide(TurnRequest::decode(merged));
}

void check_turns() {
  const auto ready_for = [](std::initializer_list<int> wrappers) {
    TurnRequest request;
    for (int wrapper : wrappers) request.rounds.set(wrapper);
    request.not_ready = Bits("\6") - request.rounds;
    return request;
  };
  const auto is = [](TurnDecision decision, TurnDecision::Step step, int wrapper) {
    return decision.step == step && decision.wrapper == wrapper;
  };
  TurnRequest in_backward = ready_for({1}), in_forward, joined;
  in_backward.may_open_more_rounds = true;
  in_forward.buffers.set(2);
  joined.joined_ranks.set(1000);
  EXPECT(is(decide_between(ready_for({1, 2}), ready_for({1, 2})), TurnDecision::kRound, 1));
  EXPECT(is(decide_between(ready_for({1, 2}), ready_for({2})), TurnDecision::kRound, 2));
  EXPECT(is(decide_between(ready_for({1}), ready_for({2})), TurnDecision::kConflict, 1));
  EXPECT(is(decide_between(in_backward, ready_for({2})), TurnDecision::kAskAgain, 0));
  EXPECT(is(decide_between(ready_for({1}), in_forward), TurnDecision::kBroadcastBuffers, 2));
  EXPECT(is(decide_between(ready_for({2}), joined), TurnDecision::kRound, 2));
  EXPECT(is(decide_between(joined, joined), TurnDecision::kAllJoined, 0));
}

}  // namespace
}  // namespace flexreduce

int main() {
  using namespace flexreduce;
  int runs = 0;
  for (int state = 0; state <= static_cast<int>(State::kEnded); ++state) {
    for (int event = 0; event <= static_cast<int>(Event::kCancel); ++event, ++runs) {
      check_pair(static_cast<State>(state), static_cast<Event>(event));
    }
  }
  check_positions_are_learned_and_forgotten();
  check_a_bucket_does_not_wait_for_a_smaller_groups_collective();
  check_turns();
  std::printf("%d runs passed\n", runs);
}
