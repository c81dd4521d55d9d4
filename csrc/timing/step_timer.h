// Measures where one rank's steps spend their time, for `diagnose()`.
//
// A step runs from the end of one round to the end of the next. At any moment it is in one phase,
// and is either computing or *blocked*: held up by communication, which includes waiting for other
// ranks. On a CPU the host's clock times each change. On an accelerator an event on the training
// stream does, since the host runs ahead. Those events are read once they have completed, and
// nothing waits for them.
#pragma once

#include <c10/core/Event.h>

#include <array>
#include <chrono>
#include <deque>
#include <optional>
#include <vector>

namespace flexreduce {

enum class StepPhase { kBeforeForward, kForward, kBackward };

struct TimedStep {
  int64_t round = 0;
  int64_t bytes_sent = 0;
  int64_t bytes_skipped = 0;
  // In seconds, by phase.
  std::array<double, 3> computing{};
  std::array<double, 3> blocked{};
};

// Its methods may be called from any thread.
class StepTimer {
 public:
  // While one of these exists the process is blocked, for every timer: a wait in one wrapper is no
  // computation of another's.
  struct Blocked {
    Blocked() { begin_blocked(); }
    Blocked(const Blocked&) = delete;
    ~Blocked() { end_blocked(); }
  };
  static void begin_blocked();
  static void end_blocked();
  static bool is_blocked();
  static int64_t steps_ended();  // By all timers together.
  // Whether this thread has made a timer or run a forward, which a background thread has not.
  static bool is_training_thread();

  explicit StepTimer(c10::Device device);
  StepTimer(const StepTimer&) = delete;
  ~StepTimer();

  // An event may not be read during a CUDA graph's capture, so such a step is not timed.
  void begin_forward(bool is_capturing);
  void enter(StepPhase phase);
  // The running step is not to be kept.
  void abandon_step();
  // `round` is the same on all ranks, so that they time the same steps.
  void end_step(int64_t round, int64_t bytes_sent, int64_t bytes_skipped);
  // The latest steps that the device has finished, oldest first.
  std::vector<TimedStep> recent_steps();

 private:
  using Clock = std::chrono::steady_clock;
  struct Activity {
    StepPhase phase;
    bool is_blocked;
  };
  // A change of activity. It has an event only on an accelerator.
  struct Mark {
    Clock::time_point time;
    std::optional<c10::Event> event;
    std::optional<Activity> next;  // Empty if what follows is not timed.
    std::optional<TimedStep> ended_step;
  };

  void mark(std::optional<TimedStep> ended_step = std::nullopt) noexcept;
  void stop_timing_step();
  void read_marks() noexcept;
  void drop_unfinished_steps();

  const c10::Device device_;
  std::optional<c10::Stream> stream_;  // Of the latest forward, unless that was captured.
  StepPhase phase_ = StepPhase::kBeforeForward;
  bool is_step_timed_ = false;
  std::deque<Mark> marks_;  // The first has been read, and the others have not.
  std::vector<c10::Event> spare_events_;
  TimedStep sums_;  // Up to the first mark.
  std::deque<TimedStep> steps_;
};

}  // namespace flexreduce
