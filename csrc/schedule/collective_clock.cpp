#include "schedule/collective_clock.h"

#include <utility>

#include "schedule/channel.h"

namespace flexreduce {
namespace {

constexpr int kRoundsPerWindow = 16;

}  // namespace

uint32_t CollectiveClock::position(int bucket) const {
  if (!expects_collectives()) return 0;
  if (newer_.positions.empty() && older_.positions.empty()) return UINT32_MAX;
  const auto ready_at = [this](size_t index) {
    const auto in = [index](const Window& window) {
      return index < window.positions.size() ? window.positions[index] : 0;
    };
    return std::max(in(newer_), in(older_));
  };
  // Backward waits for each of the model's collectives, and a collective waits for the buckets
  // before it. So the last bucket to be ready before one goes after it, where compute hides it.
  const bool is_last_before_collective = ready_at(bucket + 1) > ready_at(bucket);
  return ready_at(bucket) + is_last_before_collective;
}

void CollectiveClock::learn(const CloseMessage& merged) {
  // The counts differ if a rank that skips backward issues the model's collectives by hand.
  if (merged.has(CloseMessage::kOtherCommunication) ||
      merged.fewest_collectives < merged.collectives) {
    // Launching beside such communication can deadlock NCCL, so one that returns is held for
    // longer.
    if (!expects_other_communication()) rounds_to_hold_ *= 4;
    other_communication_until_ = rounds_ + rounds_to_hold_;
  }
  if (++rounds_ % kRoundsPerWindow == 0) older_ = std::exchange(newer_, {});
  if (!merged.has(CloseMessage::kError)) collectives_in_last_round_ = merged.collectives;
  newer_.has_collectives |= merged.collectives > 0;
  merge_maxima(newer_.positions, merged.ready_at);
}

void CollectiveClock::forget_positions() {
  newer_.positions.clear();
  older_.positions.clear();
}

}  // namespace flexreduce
