// Places buckets among the model's own collectives, such as those of SyncBatchNorm.
//
// All ranks issue those in the same order, so their count is a clock that the ranks share. A
// bucket's *position* is the count at which it is *due*. If every rank launches it after that many
// collectives and before the next, all ranks have one order, whatever their graphs are.
//
// Positions come from close messages alone, so they are the same on every rank. Each is the highest
// count at which the bucket became ready on any rank in the last 16 to 32 rounds, or one more.
#pragma once

#include "schedule/close_message.h"

namespace flexreduce {

class CollectiveClock {
 public:
  uint32_t position(int bucket) const;
  bool expects_collectives() const { return newer_.has_collectives || older_.has_collectives; }
  uint32_t collectives_in_last_round() const { return collectives_in_last_round_; }
  // Whether recent rounds had communication that gives the ranks no shared count.
  bool expects_other_communication() const { return rounds_ < other_communication_until_; }

  void learn(const CloseMessage& merged);
  // For a new layout. If collectives are expected, its buckets are not due before the close.
  void forget_positions();

 private:
  struct Window {
    bool has_collectives = false;
    std::vector<uint32_t> positions;  // By bucket.
  };

  int64_t rounds_ = 0;
  uint32_t collectives_in_last_round_ = 0;
  Window newer_;
  Window older_;
  int64_t other_communication_until_ = 0;
  int64_t rounds_to_hold_ = 16;
};

}  // namespace flexreduce
