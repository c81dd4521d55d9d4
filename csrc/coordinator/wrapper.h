// The C++ side of one FlexDDP. It turns what its hooks see into the rounds of its reducer.
#pragma once

#include "autograd/observer.h"
#include "coordinator/buffer_state.h"
#include "coordinator/communication.h"
#include "coordinator/earlier_means.h"
#include "coordinator/join_block.h"
#include "coordinator/wrapper_list.h"
#include "reducer.h"
#include "schedule/turn.h"
#include "schedule/unused_parameters.h"

namespace flexreduce {

// Where in a backward a round opens.
enum class Opening {
  kInOutermostTask,
  kInInnerTask,
  // On every rank this round is the next, and the model has not yet communicated, so it may start.
  kInInnerTaskAlone,
};

// Public methods are called with the connection's mutex held, apart from the Observer's own.
class Wrapper final : public Observer {
 public:
  // `track_parameters` and `add_to_wrapper_list` must follow. Both need a `shared_ptr` to it.
  Wrapper(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
          const ExpertSetup& experts, c10::Device comm_device, int world_size, int constructor_call,
          Options options, std::shared_ptr<Connection> connection,
          std::unique_ptr<Callbacks> callbacks);
  ~Wrapper() override;

  bool has_all_ranks_in(const c10d::ProcessGroup& group) const;
  bool has_comm_hook() const { return !reducer.transport().abilities().allows_repair; }

  // The ranks have agreed that this is the same wrapper on all of them. It is a collective.
  void finish_connecting();
  void track_parameters();
  void update_parameters(const NamedTensors& parameters);
  // The parameters may have been swapped for one forward only, as `functional_call` does.
  void confirm_parameters_before_backward() { has_unconfirmed_parameters_ = true; }
  void confirm_parameters();  // It is called without the connection's mutex.
  void begin_forward(bool is_capturing);
  void end_forward(ForwardKind kind, const std::vector<at::Tensor>& outputs);
  void arm_without_forward();
  void set_sync_wanted(bool is_wanted);  // False inside `no_sync`.

  void begin_join(bool divides_by_active_ranks, bool has_other_joinables) {
    join.emplace(*this, divides_by_active_ranks, has_other_joinables);
  }
  void end_join() { join.reset(); }

  // In a loop of `accumulate`, no backward has a round, unless it is the first since `allow_round`.
  // Rounds then divide by `total_weight`, if there is one.
  void begin_step(std::optional<double> total_weight);
  void allow_round();
  void end_step();
  // Whether a backward has added to a gradient since the last round opened, or the step began.
  bool has_local_gradients() const { return has_local_gradients_; }

  // Whether this thread has run a forward with something to train, and no backward for it yet.
  bool awaits_backward() const;
  // The backward of a constant loss stands for that one. Returns whether it has opened a round.
  bool take_constant_loss();
  // Whether that round was the last thing to happen. It answers true only once.
  bool take_round_of_constant_loss() {
    return std::exchange(rounds_at_constant_loss_, -1) == rounds_opened_;
  }
  // Hooks any new accumulators, and records the caller's current streams for the next backward.
  void prepare_for_backward(bool is_capturing);

  // `reason` is why this rank cannot launch during backward, if there is one.
  void open_round(RoundKind kind, HoldReason reason);
  // Opens the round in the current task, and reads its graph.
  void open_round_in_backward(RoundKind kind, Opening opening);
  // In the outermost task of a backward under `no_sync`.
  void begin_no_sync_backward();
  // At the end of a backward that has had no round and is not under `no_sync`. `others` are the
  // wrappers that it did go through, which answer for the parameters that they share with this one.
  // `ids` are those in its graph, which a backward that failed may not all have reached.
  bool is_auxiliary_backward(std::vector<int> ids, const Wrappers& others);
  void open_auxiliary_round();
  // A round that does not start as it opens has to hold its buckets. `merged` is the result of the
  // turn that chose the round, or is empty if it needed none.
  void start_round(const TurnRequest& merged);
  void start_round_at_close(const TurnRequest& merged);
  void hold_round_for_sharded_model() { hold_reason_ = HoldReason::kShardedModel; }
  void close_round(const std::optional<Fault>& failure);
  // Does what has to wait until all rounds of the backward have ended, since it may raise.
  void after_round();
  // Returns the parameters that the backward reached outside a round, and no other wrapper has.
  std::vector<at::Tensor> end_backward(bool has_had_round);
  // Passes a few of them to `Callbacks::note_local_gradients`. It does not need the mutex.
  void report_local_gradients(const char* source, const std::vector<at::Tensor>& parameters);

  int64_t rounds_opened() const { return rounds_opened_; }

  const uint64_t creation_order;  // In the order of construction, on this rank alone.
  const int world_size;           // Of the default group.
  // Numbers the calls of FlexDDP's constructor on this group. A copy keeps its original's.
  const int constructor_call;
  const std::shared_ptr<Connection> connection;
  const std::unique_ptr<Callbacks> callbacks;
  Reducer reducer;
  CommunicationReporter communication_reporter;
  StepTimer timer;
  BufferState buffers;
  std::optional<JoinBlock> join;

 private:
  enum class Step { kNone, kAccumulating, kMayHaveRound };
  struct AwaitedBackward {
    std::thread::id thread;
    ForwardKind forward;
  };

  void reached(const Forward* output_of) override;
  at::Tensor adapt_subclass(int id, const at::Tensor& gradient) override;
  void before_accumulating(int id) override;
  void after_accumulating(int id) override;
  bool can_add_narrow(int id, const at::Tensor& gradient) override;
  void add_narrow(int id, const at::Tensor& gradient) override;
  bool add_to_table(int id, const at::Tensor& gradient, TablePart part) override;
  void mark_ready(int id) override;
  void hook_raised(const std::exception_ptr& error) override;
  void refuse_moved(int id, const std::string& was) override;
  void refuse_late_hook(int id) override;

  void set_step(Step step);
  bool is_in_step_without_round();
  bool has_other_wrappers() const;
  void free_removed_parameters();

  EarlierMeans earlier_means_;  // For the open round.
  UnusedParameters unused_;
  std::vector<int> local_accumulations_;  // Of the running backward.
  int64_t rounds_opened_ = 0;
  int64_t rounds_at_constant_loss_ = -1;
  Step step_ = Step::kNone;
  bool is_sync_wanted_ = true;
  bool has_local_gradients_ = false;
  std::optional<AwaitedBackward> awaited_backward_;
  HoldReason hold_reason_ = HoldReason::kNone;  // Of the open round.
  bool may_start_in_inner_task_ = false;        // The same on every rank.
  std::atomic<bool> has_unconfirmed_parameters_ = false;
};

}  // namespace flexreduce
