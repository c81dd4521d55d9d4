// Whole rounds and the real host channel, over many ranks and with no torch.
#include <sys/socket.h>

#include <numeric>
#include <random>
#include <set>

#include "host/socket_channel.h"
#include "numbers.h"

namespace flexreduce {
namespace {

constexpr int kParameters = 40;
constexpr int kUnslotted = 3;  // The last ones, as if they were frozen at first.
constexpr int kPhase = 20;     // Rounds. Steady and wild phases take turns.

// What one rank's backward does. It depends only on its arguments, so any rank can replay it.
struct Program {
  Program(int seed, int round, int rank, int world) {
    const bool is_wild = round / kPhase % 2 == 1;
    const bool breaks_the_calm = round % kPhase == kPhase - 1 && rank == seed % world;
    std::seed_seq seeds{seed, is_wild || breaks_the_calm ? round : -1, is_wild ? rank : -1};
    std::mt19937 dice(seeds);
    const bool lies = is_wild || breaks_the_calm;
    for (int count = lies ? dice() % 30 : 30; count > 0; --count) {
      const int parameter = dice() % (kParameters - (lies ? 0 : kUnslotted));
      marks.push_back({parameter, !lies || dice() % 5 > 0, 1 + round + 1000 * rank});
      if (marks.back().is_foreseen) awaited.push_back(parameter);
    }
    if (lies && dice() % 4 == 0) awaited.push_back(dice() % kParameters);  // It never comes.
    if (lies && dice() % 4 == 0) accumulated[dice() % kParameters] = 7;

    // All ranks issue equally many collectives of their own, but among different marks.
    const int collectives = seed % 2 ? (is_wild ? round * 7 % 4 : 2) : 0;
    for (int count = 0; count < collectives; ++count) {
      collectives_before_mark.insert(dice() % (marks.size() + 1));
    }
    if (lies && dice() % 3 == 0) {
      reason =
          collectives > 0 || dice() % 2 ? HoldReason::kNewFunction : HoldReason::kInnerBackward;
    }
    fails = is_wild && dice() % (10 * world) == 0;
  }

  struct Mark {
    int parameter;
    bool is_foreseen;
    int64_t value;
  };
  std::vector<Mark> marks;
  std::vector<int> awaited;
  Gradients accumulated;
  std::multiset<size_t> collectives_before_mark;
  HoldReason reason = HoldReason::kNone;
  bool fails;
};

std::optional<Gradients> oracle(int seed, int round, int world) {
  Gradients sums;
  for (int rank = 0; rank < world; ++rank) {
    const Program program(seed, round, rank, world);
    if (program.fails) return std::nullopt;
    for (const auto& [parameter, value] : program.accumulated) sums[parameter] += value;
    for (const Program::Mark& mark : program.marks) sums[mark.parameter] += mark.value;
  }
  return sums;
}

Schedule first_schedule(int seed, int world) {
  std::vector<GradientSpec> specs;
  Bits slotted;
  for (int parameter = 0; parameter < kParameters; ++parameter) {
    specs.push_back({parameter % 7 == 0, parameter * 37 % 100, 4});
    if (parameter < kParameters - kUnslotted) slotted.set(parameter);
  }
  Policy policy;
  policy.sizes.capacities = {400, 1000};
  policy.sizes.last = 300;
  policy.sizes.alignment = 16;
  policy.costs = {15, 15, 120};
  policy.sizes.most_share_of_remainder = seed % 2 ? 1 : 0.5;
  if (seed % 6 == 0) policy.least_bytes_to_pack_on_arrival = 200;
  policy.skips_missing = seed % 3 == 1;
  policy.has_fixed_layout = seed % 3 == 2;
  policy.can_close_before_launching = !policy.has_fixed_layout;
  return {specs, slotted, policy};
}

std::optional<Outcome> play(const Program& program, Schedule& schedule, Numbers& mover,
                            Channel& channel, Wire& wire) {
  Round round(schedule, mover, RoundKind::kBackward);
  mover.unsent = program.accumulated;
  round.expect(program.awaited);
  round.allow_packing_on_arrival();
  round.start(channel, channel.ranks.size(), program.reason);
  for (size_t at = 0; at <= program.marks.size(); ++at) {
    for (size_t count = program.collectives_before_mark.count(at); count > 0; --count) {
      round.before_collective();
      wire.finish_sum(wire.start_sum(channel.ranks.rank, {{-round.collectives(), 0}}));
    }
    if (at == program.marks.size()) break;
    const Program::Mark& mark = program.marks[at];
    round.begin_accumulating(mark.parameter);
    mover.unsent[mark.parameter] += mark.value;
    if (mark.is_foreseen && mark.parameter % 2 && round.divisor_if_final(mark.parameter)) {
      mover.pack(mark.parameter);
    }
    round.end_accumulating(mark.parameter);
    if (mark.is_foreseen) round.mark_ready(mark.parameter);
  }
  mover.launches_before_close = mover.launches();
  std::optional<Fault> error;
  if (program.fails) error.emplace(Fault::kPeerBackward, "scripted");
  try {
    return round.close(0, error);
  } catch (const Fault& fault) {
    EXPECT(fault.kind == Fault::kPeerBackward && fault.what() == std::string("scripted"));
    return std::nullopt;
  }
}

void simulate(int world, int seed) {
  std::vector<std::vector<int>> outgoing(world), incoming(world);
  for (int stride = 1; stride < world; stride *= 2) {
    for (int rank = 0; rank < world; ++rank) {
      int ends[2];
      EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
      outgoing[rank].push_back(ends[0]);
      incoming[(rank + stride) % world].push_back(ends[1]);
    }
  }
  std::vector<int> members(world);
  std::iota(members.begin(), members.end(), 0);
  std::vector<std::optional<Gradients>> expected;
  for (int round = 0; round < 3 * kPhase; ++round) expected.push_back(oracle(seed, round, world));

  Wire wire(world);
  run_ranks(world, [&](int rank) {
    FailOnLongWait monitor;
    SocketChannel channel({rank, members}, outgoing[rank], incoming[rank], monitor);
    Schedule schedule = first_schedule(seed, world);
    for (int round = 0; round < 3 * kPhase; ++round) {
      Numbers mover(schedule, wire, rank);
      const int64_t exchanges = channel.exchanges();
      const auto outcome = play(Program(seed, round, rank, world), schedule, mover, channel, wire);
      EXPECT(outcome.has_value() == expected[round].has_value());
      if (!outcome) continue;
      EXPECT(mover.published == *expected[round] && mover.unsent.empty());
      if (round % (2 * kPhase) != kPhase - 2) continue;
      EXPECT(!outcome->repaired.any());
      if (seed % 2) continue;  // Which buckets are due early then depends on the wild rounds too.
      EXPECT(mover.launches_before_close == schedule.layout().buckets().size());
      // Nothing hides the bucket of the last gradient.
      EXPECT(outcome->early_buckets < outcome->buckets && channel.exchanges() == exchanges + 1);
    }
  });
}

}  // namespace
}  // namespace flexreduce

int main() {
  int runs = 0;
  for (int world : {1, 2, 3, 4, 5, 7, 8, 13, 33, 64}) {
    for (int seed = 0; seed < (world < 10 ? 12 : 3); ++seed, ++runs)
      flexreduce::simulate(world, seed);
  }
  std::printf("%d runs passed\n", runs);
}
