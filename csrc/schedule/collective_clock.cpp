#include "schedule/collective_clock.h"

#include <utility>

#include "schedule/channel.h"

namespace flexreduce {
namespace {

constexpr int kRoundsPerWindow = 16;

// Where each digit of a time begins.
enum Digit { kOnlyThisRank = 0, kSomeRanks = 21, kAllRanks = 42 };

Time next_in(Digit digit, Time time) { return ((time >> digit) + 1) << digit; }

// If all ranks of the subgroup give the same value, their terms add up to zero.
uint32_t checksum_term(const Subgroup& subgroup, uint64_t value) {
  uint64_t hash = subgroup.key;
  for (int step = 0; step < 2; ++step) {
    hash = (hash + value) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return static_cast<uint32_t>(hash) * static_cast<uint32_t>(subgroup.is_first * subgroup.size - 1);
}

}  // namespace

void RoundTime::tick_for_whole_group() {
  now_ = next_in(kAllRanks, now_);
  ++whole_group_collectives_;
  ++shared_collectives_;
}

void RoundTime::tick_for(const Subgroup& subgroup) {
  now_ = next_in(subgroup.size > 1 ? kSomeRanks : kOnlyThisRank, now_);
  shared_collectives_ += subgroup.size > 1;
  checksums_.of_times += checksum_term(subgroup, now_);
  checksums_.of_counts += checksum_term(subgroup, 0);
}

void RoundTime::note_send_or_receive(const Subgroup& pair) {
  checksums_.of_times += checksum_term(pair, now_);
}

void RoundTime::tick_after_sends() { now_ = next_in(kSomeRanks, now_); }

Time CollectiveClock::position(int bucket) const {
  if (!expects_collectives()) return 0;
  if (newer_.positions.empty() && older_.positions.empty()) return UINT64_MAX;
  const auto ready_at = [this](size_t index) {
    const auto in = [index](const Window& window) {
      return index < window.positions.size() ? window.positions[index] : 0;
    };
    return std::max(in(newer_), in(older_));
  };
  const Time own = ready_at(bucket), next = ready_at(bucket + 1);
  if (expects_sends()) return own;  // A bucket then waits for the next tick in any case.
  // Backward waits for each of the model's collectives, and a collective waits for the buckets
  // before it on its group. So the last bucket to be ready before one goes after it, where compute
  // hides it. A collective of fewer ranks has another stream, and runs beside the buckets.
  return next >> kAllRanks > own >> kAllRanks ? next_in(kAllRanks, own) : own;
}

void CollectiveClock::Expectation::renew(int64_t round) {
  if (round >= until) rounds *= 4;
  until = round + rounds;
}

void CollectiveClock::learn(const CloseMessage& merged) {
  // The counts differ if a rank that skips backward issues the model's collectives by hand.
  if (merged.has(CloseMessage::kOtherCommunication) ||
      merged.fewest_collectives < merged.collectives) {
    other_communication_.renew(rounds_);
  }
  if (merged.has(CloseMessage::kSends)) sends_.renew(rounds_);
  if (++rounds_ % kRoundsPerWindow == 0) older_ = std::exchange(newer_, {});
  newer_.has_collectives |= merged.has(CloseMessage::kTicks);
  merge_maxima(newer_.positions, merged.ready_at);
}

void CollectiveClock::forget_positions() {
  newer_.positions.clear();
  older_.positions.clear();
}

}  // namespace flexreduce
