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
  const auto in = [bucket](const Window& window) {
    return window.positions.empty() ? 0 : window.positions[bucket];
  };
  return std::max(in(newer_), in(older_));
}

void CollectiveClock::learn(const Summary& merged) {
  // The counts differ if a rank that skips backward issues the model's collectives by hand.
  if (merged.has(Summary::kOtherCommunication) || merged.fewest_collectives < merged.collectives) {
    // Launching beside such communication can deadlock NCCL, so one that returns is held for
    // longer.
    if (!expects_other_communication()) rounds_to_hold_ *= 4;
    other_communication_until_ = rounds_ + rounds_to_hold_;
  }
  if (++rounds_ % kRoundsPerWindow == 0) older_ = std::exchange(newer_, {});
  if (!merged.has(Summary::kError)) collectives_in_last_round_ = merged.collectives;
  newer_.has_collectives |= merged.collectives > 0;
  merge_maxima(newer_.positions, merged.ready_at);
}

void CollectiveClock::forget_positions() {
  newer_.positions.clear();
  older_.positions.clear();
}

}  // namespace flexreduce
