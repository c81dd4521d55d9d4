// What the rounds did, for `stats()` and `report()`.
#pragma once

#include "schedule/round.h"

namespace flexreduce {

struct RoundStats {
  int64_t bytes_sent = 0;
  int64_t bytes_skipped = 0;
  int64_t bytes_repaired = 0;
  int64_t buckets_launched = 0;
  int64_t buckets_launched_early = 0;
  int64_t late_gradients = 0;
  int64_t host_messages = 0;
  double wait_seconds = 0;

  void operator+=(const RoundStats& other);
};

// One parameter's totals. All but the marks and bytes count rounds.
struct Usage {
  int64_t used_here = 0;
  int64_t used_anywhere = 0;
  int64_t marks = 0;
  int64_t late = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_skipped = 0;
};

class Ledger {
 public:
  // `unshared` are the experts that no other rank holds, so that their bytes never travel.
  void add(const Outcome& outcome, const std::vector<GradientSpec>& specs, const Bits& unshared,
           RoundStats measured);
  // These happen between rounds, and are added with the next one.
  void note_mark(int index);
  void note_wait(double seconds) { earlier_wait_seconds_ += seconds; }

  int64_t rounds = 0;
  RoundStats last;
  RoundStats total;
  std::vector<Usage> usage;  // By index.

 private:
  std::vector<int64_t> earlier_marks_;  // By index.
  double earlier_wait_seconds_ = 0;
};

}  // namespace flexreduce
