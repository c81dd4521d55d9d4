#pragma once

#include <chrono>

namespace flexreduce {

// Is told of every long wait for another rank, so that it can log the wait or end it.
class WaitMonitor {
 public:
  virtual ~WaitMonitor() = default;

  // Throws to give up. `peer` is the rank that is awaited, or -1 if that is not known.
  virtual void still_waiting(double seconds, int peer) = 0;
  virtual void wait_began() {}
  virtual void wait_ended() {}

  double seconds_waited = 0;
};

// One wait. Its owner blocks for at most kTick at a time, and calls `tick` in between.
class Wait {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kTick{50};

  explicit Wait(WaitMonitor& monitor) : monitor_(monitor) { monitor_.wait_began(); }
  Wait(const Wait&) = delete;
  ~Wait() {
    monitor_.seconds_waited += seconds();
    monitor_.wait_ended();
  }

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  void tick(int peer = -1) {
    if (Clock::now() - last_tick_ < kTick) return;
    last_tick_ = Clock::now();
    monitor_.still_waiting(seconds(), peer);
  }

 private:
  WaitMonitor& monitor_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_tick_ = start_;
};

}  // namespace flexreduce
