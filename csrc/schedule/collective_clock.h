// Places buckets among the model's own collectives, such as those of SyncBatchNorm or of experts.
//
// [Note: The clock of collectives]
// The ranks of a group issue its collectives in the same order, so counting them gives a *time*
// that those ranks share. A bucket's *position* is the time at which it is *due*. If every rank
// launches it no earlier, and before the first collective with a later time, the job's collectives
// have one order, whatever the ranks' graphs are.
//
// A time has three digits, which count the collectives that hold all of the wrapper's ranks, some
// of them, and only this one (as under tensor parallelism). A collective clears the digits below
// its own. So replicas that drop different tensor-parallel layers agree again at the next
// all-to-all:
//
//     rank 0:  all-reduce 0.0.1,  all-reduce 0.0.2,  all-to-all 0.1.0,  all-reduce 0.1.1
//     rank 2:  all-reduce 0.0.1,                     all-to-all 0.1.0,  all-reduce 0.1.1
//
// Groups that cross each other can still give one collective two times. The close message shows
// that, and buckets are then held for a while.
//
// Positions come from close messages alone, so they are the same on every rank. Each is the latest
// time at which the bucket became ready on any rank in the last 16 to 32 rounds, or the next one.
#pragma once

#include "schedule/close_message.h"

namespace flexreduce {

// Those of the wrapper's ranks that take part in a collective, or in a send and its receive.
struct Subgroup {
  int size;
  bool is_first;  // This rank is the lowest of them, or the sender.
  uint64_t key;   // The same for all of them, and another for other ranks.
};

// The time on one rank in one round.
class RoundTime {
 public:
  Time now() const { return now_; }
  uint32_t whole_group_collectives() const { return whole_group_collectives_; }
  // Those in which any other rank of the wrapper takes part.
  uint32_t shared_collectives() const { return shared_collectives_; }
  const Checksums& checksums() const { return checksums_; }

  void tick_for_whole_group();
  void tick_for(const Subgroup& subgroup);
  // The sends and receives between two gradients have one time, which ends after the last of them.
  void note_send_or_receive(const Subgroup& pair);
  void tick_after_sends();

 private:
  Time now_ = 0;
  uint32_t whole_group_collectives_ = 0;
  uint32_t shared_collectives_ = 0;
  Checksums checksums_;
};

// What the rounds so far say of the model's communication.
class CollectiveClock {
 public:
  Time position(int bucket) const;
  bool expects_collectives() const { return newer_.has_collectives || older_.has_collectives; }
  bool expects_sends() const { return rounds_ < sends_.until; }
  // Whether recent rounds had communication that gives the ranks no shared time.
  bool expects_other_communication() const { return rounds_ < other_communication_.until; }

  void learn(const CloseMessage& merged);
  // For a new layout. If collectives are expected, its buckets are not due before the close.
  void forget_positions();

 private:
  struct Window {
    bool has_collectives = false;
    std::vector<Time> positions;  // By bucket.
  };
  // Communication that comes unexpected can deadlock NCCL, so what returns is expected for longer.
  struct Expectation {
    void renew(int64_t round);

    int64_t until = 0;
    int64_t rounds = 16;
  };

  int64_t rounds_ = 0;
  Window newer_;
  Window older_;
  Expectation sends_;
  Expectation other_communication_;
};

}  // namespace flexreduce
