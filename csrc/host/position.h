#pragma once

#include <mutex>
#include <utility>

namespace flexreduce {

// How far a rank has come in the communication that all ranks of a group share: the exchanges on
// the host channel, and the user's own collectives since the last of those. Ranks that are in step
// have the same position, so a smaller one shows who is holding up the others.
//
// It is read on a thread of its own, which must not wait for the connection's mutex.
class Position {
 public:
  using Value = std::pair<int64_t, int64_t>;

  void note_collective(int64_t exchanges) {
    const std::lock_guard lock(mutex_);
    value_ = {exchanges, value_.first == exchanges ? value_.second + 1 : 1};
  }

  Value read(int64_t exchanges) const {
    const std::lock_guard lock(mutex_);
    return value_.first == exchanges ? value_ : Value{exchanges, 0};
  }

 private:
  mutable std::mutex mutex_;
  Value value_;
};

}  // namespace flexreduce
