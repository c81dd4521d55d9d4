// The one owner of a backward, from its first call until the end of its outermost task.
//
// At the first thing in that task that concerns any wrapper (a hook, a collective of the model's
// own, or a call of backward) it opens the round of every wrapper in the graph. A wrapper that only
// an inner backward reaches opens then. It tells the open rounds of the model's collectives, and in
// the end closes or fails the sharded models' pass and then the rounds, in an order that the ranks
// share.
#pragma once

#include <condition_variable>

#include "coordinator/sharded.h"
#include "coordinator/turns.h"

namespace flexreduce {

// Its methods may be called from any of the backward's threads, without the GIL.
class Backward : public std::enable_shared_from_this<Backward> {
 public:
  struct Causes {
    std::optional<Fault> thrown_in_task;
    // Why the groups were aborted. The model may then have tripped over an aborted collective's
    // output, or have been refused its next one.
    std::exception_ptr abort;
  };

  // One call of backward or autograd.grad from Python, for as long as this object lives on the
  // calling thread. The engine copies that thread's state, so the call's tasks can find it there.
  class Call {
   public:
    Call();

    bool is_outermost() const { return is_outermost_; }
    Backward& backward() { return *backward_; }

    // Its loss is a constant, so it counts as zeros for the wrappers that await a backward.
    void stand_in_for_awaited_backwards();
    // The outermost call ends the rounds that are still open, before its caller goes on.
    void returned();
    // The same, if the engine raised. Returns the errors of ours that may have caused that.
    Causes raised();

   private:
    std::shared_ptr<Backward> backward_;
    bool is_outermost_;
    std::optional<c10::DebugInfoGuard> guard_;
  };

  // That of the current task. All tasks that were not started from Python share one.
  static std::shared_ptr<Backward> current();

  // One of the wrapper's hooks is running: on an output of this forward, or else on a parameter.
  void on_hook(const std::shared_ptr<Wrapper>& wrapper, const Forward* output_of);
  // A hook of a sharded module is running.
  void on_sharded_hook();
  bool may_have_started_rounds();
  void before_communication(const Communication& communication);
  // Blocks until the model's collective has completed, and meanwhile notices lost and failed ranks.
  void wait_for(c10d::Work& work);
  // The engine turns a Fault into a plain RuntimeError, so the call gets it from here.
  void note_error(const std::exception_ptr& error);

  // Null if the process has no sharded model. It is set before the engine starts, and never again,
  // so it needs no lock.
  std::shared_ptr<ShardedBackward> sharded;

 private:
  class TaskEnd;
  struct Participant {
    enum Part { kBypassed, kNoSync, kRound };

    std::shared_ptr<Wrapper> wrapper;
    Part part = kBypassed;
    std::optional<BypassingGraph> graph;  // Read when the backward first reaches a parameter.
  };

  bool watch_current_task();
  void open_rounds_in_graph(const Wrapper* reached, const Forward* output_of);
  void start_first_group(Urgency urgency);
  bool must_start_before_collective(const Wrappers& group) const;
  Participant& participant(const std::shared_ptr<Wrapper>& wrapper);
  void open_round_if_involved(const std::shared_ptr<Wrapper>& wrapper,
                              const Involvement& involvement, bool is_outermost_task);
  std::vector<Wrappers> rounds_by_group() const;
  std::exception_ptr open_auxiliary_rounds();
  void task_succeeded();
  void task_failed() noexcept;
  void end(bool has_failed);

  std::recursive_mutex mutex_;
  std::condition_variable_any task_ended_;
  std::vector<int> watched_tasks_;
  int running_tasks_ = 0;  // Of those.
  std::vector<Participant> participants_;
  std::vector<Communication> communications_;
  Causes causes_;
  // Whether the rounds may start before the close. It is unset until that has been decided.
  std::optional<bool> may_start_early_;
};

}  // namespace flexreduce
