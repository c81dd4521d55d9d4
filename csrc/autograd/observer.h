// One wrapper's hooks in the autograd graph, and what they say about a backward: whether it is to
// synchronise, and which gradients are still to come.
//
// A wrapper is *armed* from a forward outside `no_sync` until the next round or forward. An
// *accumulator* is a parameter's AccumulateGrad node.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "autograd/casts.h"
#include "autograd/forecast.h"
#include "schedule/embedding_rows.h"
#include "schedule/round_state.h"

namespace flexreduce {

// What the current task means for a wrapper.
struct Involvement {
  std::optional<RoundKind> round;
  bool is_no_sync = false;  // There is no round, and the user has asked for none.
};

// What the graph of a backward outside the wrapper shows.
struct BypassingGraph {
  std::vector<int> ids;
  bool has_layer_on_data;  // A penalty on the weights has none.
};

// Its methods may be called from any thread, without the GIL. It holds no lock while it calls the
// virtual ones, except those that only throw.
class Observer : public std::enable_shared_from_this<Observer> {
 public:
  virtual ~Observer() = default;

  // Hooks a parameter's accumulator, unless that is done. `.to()` and unfreezing make new ones.
  void track(int id, const at::Tensor& parameter);
  // Lets go of the parameter and its accumulator.
  void untrack(int id);
  bool tracks(const at::Tensor& parameter) const;
  // Removes the hooks for good.
  void detach();
  bool is_detached() const { return is_detached_; }

  void begin_observing_forward();
  void end_observing_forward(ForwardKind kind, const std::vector<at::Tensor>& outputs);
  // While it is armed, the next backward synchronises, whatever its graph.
  void set_armed(bool is_armed);
  // Off inside `no_sync`.
  void set_sync_enabled(bool is_enabled) { is_sync_enabled_ = is_enabled; }

  // Whether the user has asked for a round, by a forward or by hand, that has not yet run.
  bool is_armed() const;
  bool is_sync_enabled() const { return is_sync_enabled_; }

  // For a task that has reached one of the hooks. `output_of` is the forward whose output it was.
  Involvement involvement_at_hook(const Forward* output_of);
  // For a task that may never reach one.
  Involvement involvement_in_graph();
  BypassingGraph read_bypassing_graph() const;

  // The round has opened in the current task. Hooks the accumulators that its graph has and the
  // parameters no longer do, and returns the ids that `mark_ready` will be called with.
  // With `trusts_hidden_uses` false, every id waits for every reentrant node.
  struct Expected {
    std::vector<int> ids;
    bool has_new_function;
    bool has_user_hook;
    std::vector<TableUses> tables;  // Those that this round splits, if only as a trial.
  };
  Expected follow_outermost_task(bool trusts_hidden_uses,
                                 c10::function_ref<bool(int id)> may_split);
  // The same for a task that shows only a part of the backward, as when a cached contrastive loss
  // runs one for each chunk from a hook. If it `may_predict`, it expects what the last round had.
  std::optional<std::vector<int>> follow_inner_task(bool may_predict);
  // In an outermost task: lets `add_narrow` take gradients before autograd casts them.
  void hook_casts();
  void stop_following();
  // Whether the round that has just ended, and the one before, opened in an inner task and had the
  // same accumulations. It answers once for each round.
  bool take_inner_steadiness();
  // This node of the outermost task is running a backward that has reached the hooks.
  void note_reentry(const Node& node);

 protected:
  // A hook is running: on an output of this forward, or else on a parameter.
  virtual void reached(const Forward* output_of) = 0;
  // Returns what autograd is to accumulate in place of a gradient that is a tensor subclass.
  virtual at::Tensor adapt_subclass(int id, const at::Tensor& gradient) = 0;
  virtual void before_accumulating(int id) = 0;
  virtual void after_accumulating(int id) = 0;
  virtual bool can_add_narrow(int id, const at::Tensor& gradient) = 0;
  // It takes the place of autograd's own accumulation, before `after_accumulating`.
  virtual void add_narrow(int id, const at::Tensor& gradient) = 0;
  // Adds a part of a split table's gradient to `.grad`, or returns false to leave it to autograd.
  virtual bool add_to_table(int id, const at::Tensor& gradient, TablePart part) = 0;
  virtual void mark_ready(int id) = 0;
  virtual void hook_raised(const std::exception_ptr& error) = 0;
  [[noreturn]] virtual void refuse_moved(int id, const std::string& was) = 0;
  [[noreturn]] virtual void refuse_late_hook(int id) = 0;

 private:
  struct OutputHook;
  struct Tracked {
    at::Tensor parameter;
    c10::SmallVector<int64_t, 2> sizes;  // Those that the accumulator expects of a gradient.
    std::unique_ptr<HookedNode> accumulator;
  };
  struct LeafOutput {
    at::Tensor tensor;
    Forward* forward = nullptr;
    std::unique_ptr<HookedNode> accumulator;
  };
  struct OpenRound {
    std::shared_ptr<Forecast> forecast;  // Null if the round opened in an inner task.
    std::vector<std::unique_ptr<HookedNode>> replaced_accumulators;
    std::set<int> split_tables;  // Those of which a hook has taken a part.
    // By id, for a round with no forecast.
    std::vector<int> inner_accumulations;
    std::vector<int> awaited_counts;
  };

  template <class Call>
  auto as_hook(Call call);
  std::unique_ptr<HookedNode> hook_accumulator(NodePtr node, int id);
  bool note_accumulated(int id);
  at::Tensor take_narrow_gradient(int id);
  void hook_table_use(Node& node, const TableUses& table, TablePart part);
  bool has_taken_all_parts(int id, const at::Tensor& remainder);
  void hook_output(const at::Tensor& output, Forward& forward);
  void unhook_unneeded_leaves();
  bool task_accumulates_here() const;
  Involvement involvement(Forward::Sync through_output);
  std::shared_ptr<Forecast> follow_task(bool trusts_hidden_uses);
  void hook_replaced_accumulator(Node& accumulator, int id);

  mutable std::recursive_mutex mutex_;
  std::vector<Tracked> tracked_;  // By id.
  const std::shared_ptr<IdsByTensor> ids_ = std::make_shared<IdsByTensor>();
  const std::shared_ptr<Forwards> forwards_ = std::make_shared<Forwards>();
  std::unordered_map<const Node*, LeafOutput> leaf_outputs_;
  size_t leaf_outputs_kept_ = 0;
  History history_;
  std::optional<RoundKind> armed_for_;
  std::optional<OpenRound> round_;
  // By task and id: gradients on their way from a cast's hook to the accumulator, which runs next.
  std::map<std::pair<int, int>, at::Tensor> narrow_gradients_;
  std::atomic<int> last_accumulating_task_ = kNoTask;
  std::atomic<int> split_task_ = kNoTask;  // The latest in which a table was split.
  std::atomic<bool> is_sync_enabled_ = true;
  std::atomic<bool> is_detached_ = false;
};

}  // namespace flexreduce
