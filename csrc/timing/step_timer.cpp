#include "timing/step_timer.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>
#include <utility>

namespace flexreduce {
namespace {

constexpr size_t kStepsKept = 32;
// An event costs microseconds, and a step may have hundreds of collectives. So after its first
// steps an accelerator times only one in this many. A prime does not fall in step with logging.
constexpr int64_t kSamplingPeriod = 7;
// A step with more unread marks is given up, so that a loop with no forward cannot pile them up.
constexpr size_t kMostUnreadMarks = 16384;
// torch 2.16 calls this value TIMING, and deprecates its older name, BACKEND_DEFAULT.
constexpr auto kEnableTiming = static_cast<c10::EventFlag>(1);

// These two are never destroyed, since autograd's threads may outlive the statics. The mutex guards
// the timers too, and no other lock is taken while it is held.
auto& timers_mutex = *new std::mutex;
auto& all_timers = *new std::set<StepTimer*>;
std::atomic<int> blocked_scopes = 0;
std::atomic<int64_t> steps_of_all_timers = 0;
thread_local bool trains_on_this_thread = false;

}  // namespace

StepTimer::StepTimer(c10::Device device) : device_(device) {
  trains_on_this_thread = true;
  const std::lock_guard lock(timers_mutex);
  all_timers.insert(this);
}

StepTimer::~StepTimer() {
  const std::lock_guard lock(timers_mutex);
  all_timers.erase(this);
}

void StepTimer::begin_blocked() {
  const std::lock_guard lock(timers_mutex);
  if (++blocked_scopes > 1) return;
  for (StepTimer* timer : all_timers) timer->mark();
}

void StepTimer::end_blocked() {
  const std::lock_guard lock(timers_mutex);
  if (--blocked_scopes > 0) return;
  for (StepTimer* timer : all_timers) timer->mark();
}

bool StepTimer::is_blocked() { return blocked_scopes > 0; }

int64_t StepTimer::steps_ended() { return steps_of_all_timers; }

bool StepTimer::is_training_thread() { return trains_on_this_thread; }

void StepTimer::begin_forward(bool is_capturing) {
  trains_on_this_thread = true;
  const std::lock_guard lock(timers_mutex);
  phase_ = StepPhase::kForward;
  if (is_capturing) {
    stream_.reset();
    return stop_timing_step();
  }
  if (!device_.is_cpu()) stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  mark();
  read_marks();
}

void StepTimer::enter(StepPhase phase) {
  const std::lock_guard lock(timers_mutex);
  if (std::exchange(phase_, phase) != phase) mark();
}

void StepTimer::abandon_step() {
  const std::lock_guard lock(timers_mutex);
  stop_timing_step();
}

// The marks of earlier steps stay, to be read later. This step's have no end, and are dropped then.
void StepTimer::stop_timing_step() {
  if (!marks_.empty()) marks_.back().next.reset();
  is_step_timed_ = false;
}

void StepTimer::end_step(int64_t round, int64_t bytes_sent, int64_t bytes_skipped) {
  const std::lock_guard lock(timers_mutex);
  ++steps_of_all_timers;
  phase_ = StepPhase::kBeforeForward;
  mark(TimedStep{round, bytes_sent, bytes_skipped, {}, {}});
  const bool is_sampled = round <= static_cast<int64_t>(kStepsKept) || round % kSamplingPeriod == 0;
  if (!device_.is_cpu() && !(stream_ && is_sampled)) return stop_timing_step();
  if (!std::exchange(is_step_timed_, true)) mark();
}

std::vector<TimedStep> StepTimer::recent_steps() {
  const std::lock_guard lock(timers_mutex);
  read_marks();
  return {steps_.begin(), steps_.end()};
}

void StepTimer::mark(std::optional<TimedStep> ended_step) noexcept {
  if (!is_step_timed_) return;
  if (marks_.size() > kMostUnreadMarks) return drop_unfinished_steps();
  const Activity next{phase_, blocked_scopes > 0};
  Mark& added = marks_.emplace_back(Mark{Clock::now(), std::nullopt, next, ended_step});
  if (device_.is_cpu()) return read_marks();
  try {
    if (spare_events_.empty()) {
      spare_events_.emplace_back(device_.type(), kEnableTiming);
    }
    added.event = std::move(spare_events_.back());
    spare_events_.pop_back();
    added.event->record(*stream_);
  } catch (const std::exception&) {  // A device that has failed is for the training step to report.
    drop_unfinished_steps();
  }
}

void StepTimer::read_marks() noexcept {
  try {
    for (; marks_.size() > 1; marks_.pop_front()) {
      Mark& from = marks_[0];
      const Mark& to = marks_[1];
      // The two may be on different streams, so neither implies the other.
      if (to.event && !(to.event->query() && from.event->query())) return;
      if (from.next) {
        const double seconds = to.event
                                   ? from.event->elapsedTime(*to.event) / 1000
                                   : std::chrono::duration<double>(to.time - from.time).count();
        auto& by_phase = from.next->is_blocked ? sums_.blocked : sums_.computing;
        by_phase[static_cast<int>(from.next->phase)] += std::max(seconds, 0.0);
      }
      if (to.ended_step) {
        TimedStep& step = steps_.emplace_back(*to.ended_step);
        step.computing = sums_.computing;
        step.blocked = sums_.blocked;
        if (steps_.size() > kStepsKept) steps_.pop_front();
      }
      if (to.ended_step || !from.next) sums_ = {};
      if (from.event) spare_events_.push_back(std::move(*from.event));
    }
  } catch (const std::exception&) {  // Not every accelerator can time events.
    drop_unfinished_steps();
  }
}

void StepTimer::drop_unfinished_steps() {
  marks_.clear();
  sums_ = {};
  is_step_timed_ = false;
}

}  // namespace flexreduce
