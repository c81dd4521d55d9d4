// Turns the engine's hooks into the events of a round: it opens, gradients arrive, it ends.
//
// A *backward* lasts from the first of our hooks that fires until the outermost task ends. It opens
// a round if the wrapper is *armed*, or if its graph comes from a forward that was to synchronise.
#pragma once

#include <mutex>
#include <optional>

#include "autograd/forecast.h"
#include "autograd/task_end.h"

namespace flexreduce {

class Observer : public TaskWatcher, public std::enable_shared_from_this<Observer> {
 public:
  enum class Opening { kFresh, kRepeat, kEither };
  // Why the launch order cannot be trusted to this backward's graph.
  enum class HoldReason { kNone, kNewFunction, kOtherWrapper, kInnerBackward };

  ~Observer() override;

  // Callers hold this, and must not hold the GIL while they wait for it.
  mutable std::recursive_mutex mutex;

  void end_forward(bool synchronises, const std::vector<at::Tensor>& outputs);
  // The next backward synchronises, whatever its graph.
  void arm() { is_armed_ = true; }
  // Off inside `no_sync`.
  void set_sync_enabled(bool is_enabled) { is_sync_enabled_ = is_enabled; }
  // Removes the hooks for good.
  void detach();

 protected:
  Observer();

  // Hooks a parameter's accumulator, unless that is done. `.to()` and unfreezing make new ones.
  void track(int id, const at::Tensor& parameter);
  void begin_watching_forward();
  void disarm() { is_armed_ = false; }
  // Forgets a backward whose end never came. Returns whether it had opened a round.
  bool forget_unfinished_backward();
  // Off once a rank has joined, since it shadows only one round for each forward.
  void set_repeats_enabled(bool is_enabled) { are_repeats_enabled_ = is_enabled; }
  void distrust_predicted_uses() { are_predicted_uses_trusted_ = false; }

  virtual void open_round(Opening opening) = 0;
  virtual void expect(const std::vector<int>& awaited, HoldReason reason) = 0;
  virtual void before_mark(int id) = 0;
  virtual void after_mark(int id) = 0;
  virtual void settle(int id) = 0;
  virtual void close_round() = 0;
  virtual void fail_round() noexcept = 0;
  virtual void bypassed(int id) = 0;
  [[noreturn]] virtual void refuse_moved(int id, const std::string& was) = 0;

 private:
  struct Backward {
    std::vector<int> tasks;  // Those that are watched and have not ended.
    bool is_open = false;
    bool is_quiet = false;  // It is meant not to synchronise.
    int first_marked = -1;
    std::shared_ptr<Forecast> forecast;
    std::vector<std::unique_ptr<HookedNode>> replaced_accumulators;
  };
  struct Tracked {
    at::Tensor parameter;
    std::unique_ptr<HookedNode> accumulator;
  };

  template <class Call>
  auto as_hook(Call call);
  std::unique_ptr<HookedNode> hook_accumulator(NodePtr node, int id);
  void hook_output(const at::Tensor& output, const std::shared_ptr<Forward>& forward);
  void enter_task(Forward* through);
  void consider_opening(Forward* through);
  bool task_accumulates_here() const;
  void open(Opening opening, Forward* through);
  void hook_replaced_accumulator(Node& accumulator, int id);
  HoldReason find_hold_reason(const Forecast& forecast, const Forward* through) const;
  bool takes_part_in_current_task();
  bool is_shared_with_another_wrapper(int id) const;
  bool leave_task(int task);
  void task_succeeded(int task) override;
  void task_failed(int task) noexcept override;

  const uint64_t turn_;  // In the order of construction.
  std::vector<Tracked> tracked_;
  IdsByTensor ids_;
  Forwards forwards_;
  History history_;
  std::optional<Backward> backward_;
  bool is_armed_ = false;
  bool is_sync_enabled_ = true;
  bool are_repeats_enabled_ = true;
  bool are_predicted_uses_trusted_ = true;
  bool has_surveyed_ = false;
  bool is_detached_ = false;
};

}  // namespace flexreduce
