#include "schedule/ledger.h"

#include <utility>

namespace flexreduce {

void RoundStats::operator+=(const RoundStats& other) {
  bytes_sent += other.bytes_sent;
  bytes_skipped += other.bytes_skipped;
  bytes_repaired += other.bytes_repaired;
  buckets_launched += other.buckets_launched;
  buckets_launched_early += other.buckets_launched_early;
  late_gradients += other.late_gradients;
  host_messages += other.host_messages;
  wait_seconds += other.wait_seconds;
}

void Ledger::note_mark(int index) {
  if (index >= static_cast<int>(earlier_marks_.size())) earlier_marks_.resize(index + 1);
  ++earlier_marks_[index];
}

void Ledger::add(const Outcome& outcome, const std::vector<GradientSpec>& specs,
                 const Bits& unshared, RoundStats measured) {
  last = measured;
  last.wait_seconds += std::exchange(earlier_wait_seconds_, 0);
  last.buckets_launched = outcome.buckets;
  last.buckets_launched_early = outcome.early_buckets;
  usage.resize(specs.size());
  earlier_marks_.resize(specs.size());
  const auto used = [](const CloseMessage& by) {
    return by.sent | by.leftover | by.sparse | by.only_rows;
  };
  const Bits anywhere = used(outcome.merged), here = used(outcome.mine);
  for (size_t index = 0; index < specs.size(); ++index) {
    const int64_t bytes = unshared[index] ? 0 : specs[index].bytes();
    int64_t sent = outcome.travelled[index] * bytes;
    if (const auto rows = outcome.rows.find(static_cast<int>(index)); rows != outcome.rows.end()) {
      sent += bytes / specs[index].rows * rows->second.count();
    }
    const int64_t repaired = outcome.repaired[index] * bytes;
    const int64_t skipped = std::max<int64_t>(0, outcome.slotted[index] * bytes - sent - repaired);
    last.bytes_sent += sent;
    last.bytes_repaired += repaired;
    last.bytes_skipped += skipped;
    last.late_gradients += outcome.mine.leftover[index];
    Usage& own = usage[index];
    own.used_here += here[index];
    own.used_anywhere += anywhere[index];
    own.marks += std::exchange(earlier_marks_[index], 0);
    own.late += outcome.mine.leftover[index];
    own.bytes_sent += sent + repaired;
    own.bytes_skipped += skipped;
  }
  for (int index : outcome.marks) ++usage[index].marks;
  total += last;
  ++rounds;
}

}  // namespace flexreduce
