#include "schedule/ledger.h"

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

void Ledger::add(const Outcome& outcome, const std::vector<Item>& items, RoundStats measured) {
  last = measured;
  last.buckets_launched = outcome.buckets;
  last.buckets_launched_early = outcome.early_buckets;
  usage.resize(items.size());
  const Bits anywhere = outcome.merged.sent | outcome.merged.leftover | outcome.merged.sparse;
  const Bits here = outcome.mine.sent | outcome.mine.leftover | outcome.mine.sparse;
  for (size_t index = 0; index < items.size(); ++index) {
    const int64_t bytes = items[index].bytes();
    const int64_t sent = outcome.travelled[index] * bytes;
    const int64_t repaired = outcome.repaired[index] * bytes;
    const int64_t skipped = sent + repaired == 0 ? outcome.slotted[index] * bytes : 0;
    last.bytes_sent += sent;
    last.bytes_repaired += repaired;
    last.bytes_skipped += skipped;
    last.late_gradients += outcome.mine.leftover[index];
    Usage& own = usage[index];
    own.used_here += here[index];
    own.used_anywhere += anywhere[index];
    own.late += outcome.mine.leftover[index];
    own.bytes_sent += sent + repaired;
    own.bytes_skipped += skipped;
  }
  for (int index : outcome.marks) ++usage[index].marks;
  total += last;
  ++rounds;
}

}  // namespace flexreduce
