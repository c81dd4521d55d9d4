// One wrapper's rounds: its parameters, buckets and transport, and the round that is open.
//
// It knows nothing of autograd or of other wrappers. The coordinator tells it when a round opens,
// starts and closes. Every method is called with the connection's mutex held.
#pragma once

#include <ATen/Context.h>

#include <functional>

#include "callbacks.h"
#include "gradients/tensor_mover.h"
#include "host/connection.h"
#include "schedule/ledger.h"

namespace flexreduce {

struct Options {
  std::vector<int64_t> bucket_bytes;  // Empty to suit the transport.
  std::optional<c10::ScalarType> reduce_dtype;
  bool keeps_gradients_apart = false;
  bool lazy_bucket_allocation = false;
  // Under this flag DDP waits for no parameter, so no backward is auxiliary.
  bool find_unused_parameters = false;
  int64_t unused_rounds = 0;  // When to warn of unused parameters.
};

// What the ranks have agreed on about their experts. See schedule/experts.h.
struct ExpertSetup {
  Experts experts;
  std::vector<GroupPtr> groups;  // This rank's, by partition.
};

// A restarted job must then repeat the bits of one that went on, so no sum may depend on history.
inline bool is_deterministic() { return at::globalContext().deterministicAlgorithms(); }

class Reducer final : private Connection::Client {
 public:
  // `slotted` are the positions of the parameters that are expected to get dense gradients.
  Reducer(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
          const ExpertSetup& experts, c10::Device comm_device, Connection& connection,
          Options options, Callbacks& callbacks);

  // Runs a step that involves other ranks, as Connection::run does.
  void communicate(c10::function_ref<void()> step) { connection_.run(*this, step); }

  void take_number_in_group() { number_in_group_ = connection_.add_wrapper(); }
  // The wrapper's number, which is the same on every rank, or 0 before it has connected.
  int number_in_group() const { return number_in_group_; }

  // Every rank must make the same of these calls, before its next bucket is launched.
  void set_interconnect(Interconnect interconnect);
  void use_process_group() { set_transport(make_process_group_transport(group_)); }
  void use_shared_memory(int descriptor);
  void use_comm_hook(std::unique_ptr<c10d::CommHookInterface> hook, CommHookUse use);
  void promise_static_graph() { schedule_.promise_static_graph(); }

  // Allocates the buckets before the activations, so that running out of memory is recoverable.
  void reserve_buckets();
  // Notes the caller's streams, for the backward to come.
  void prepare_for_backward(bool is_capturing);
  // Makes the current streams follow the round that has just closed, or raises if none has.
  void finalize_backward();
  void forget_closed_round() { closing_streams_.reset(); }

  // These bracket a backward under `no_sync`, whose gradients accumulate in the buckets.
  void begin_no_sync_backward();
  void end_no_sync_backward();

  // These pass a backward's events to the open round, and turn parameter ids into shared indices.
  void open_round(RoundKind kind);
  void expect(const std::vector<int>& ids);
  // For a round that opens after its backward, which reached these.
  void replay_accumulations(const std::vector<int>& ids);
  void allow_packing_on_arrival() { open_->round.allow_packing_on_arrival(); }
  void leave_out_means() { open_->mover.leave_out_means(); }
  void start_round(double divisor, HoldReason reason);
  void before_accumulating(int id, bool has_user_hook);
  void after_accumulating(int id, bool has_user_hook);
  bool can_add_narrow(int id, const at::Tensor& gradient);
  void add_narrow(int id, const at::Tensor& gradient);
  bool may_split(int id);
  void note_lookup(int id, const at::Tensor& indices);
  bool add_to_table(int id, const at::Tensor& gradient, TablePart part);
  void mark_ready(int id);
  void before_collective();
  void before_subgroup_collective(const Subgroup& subgroup);
  void before_send_or_receive(const Subgroup& pair);
  void before_other_communication();
  // Blocks until it has completed, and meanwhile notices lost and failed ranks.
  void wait_for_model_collective(c10d::Work& work);
  // This rank's backward has raised, and the round is about to be closed.
  void announce_failure();
  // Returns what the ranks said in their close messages.
  CloseMessage close_round(uint16_t flags, const std::optional<Fault>& failure);
  // Ends a round that will not close, because an earlier one raised or the ranks are out of step.
  void discard_round();
  const Round* round() const { return open_ ? &open_->round : nullptr; }
  // These happen between rounds, and count towards the next one's statistics.
  void note_local_accumulations(const std::vector<int>& ids);
  void note_wait_for_buffers(double seconds) { ledger_.note_wait(seconds); }
  // Warns of what the last round showed. A warning may raise, so all rounds must have ended.
  void warn_after_round();

  Registry& registry() { return registry_; }
  ScaledMeans& scaled_means() { return scaled_means_; }
  const Group& group() const { return group_; }
  const Options& options() const { return options_; }
  const Schedule& schedule() const { return schedule_; }
  const Ledger& ledger() const { return ledger_; }
  const Transport& transport() const { return *transport_; }
  HoldReason last_hold_reason() const { return last_hold_reason_; }

 private:
  struct OpenRound {
    OpenRound(TensorMover::Context context, Schedule& schedule, RoundKind kind,
              std::vector<c10::Stream> streams)
        : mover(context, kind, std::move(streams)),
          round(schedule, mover, kind,
                is_deterministic() ? Batching::kEachAlone : Batching::kTogether),
          exchanges_before(context.connection.exchanges()),
          seconds_waited_before(context.connection.seconds_waited) {}

    TensorMover mover;
    Round round;
    std::optional<CollectivesInFlight::Tracking> tracking;  // Empty during a CUDA graph's capture.
    bool has_failed = false;
    const c10d::Work* model_collective = nullptr;  // While this rank is waiting for it.
    const int64_t exchanges_before;
    const double seconds_waited_before;
  };

  void still_waiting(double seconds, int peer) override;
  std::string describe_absent_ranks() override;

  std::vector<int> indices_of(const std::vector<int>& ids);
  bool may_misorder_collectives() const;
  TensorMover::Context mover_context();
  void conclude_round(const Outcome& outcome);
  void note_warnings(const Outcome& outcome);
  void end_round();
  bool allocates_lazily() const;
  void set_transport(std::unique_ptr<Transport> transport);
  Policy policy() const;
  void apply_policy();

  Connection& connection_;
  const Options options_;
  Callbacks& callbacks_;
  int number_in_group_ = 0;
  Registry registry_;
  Group group_;
  ScaledMeans scaled_means_{registry_, group_};
  std::unique_ptr<Transport> transport_;
  Interconnect interconnect_ = Interconnect::kSeveralHosts;
  Schedule schedule_;
  BucketStorages buckets_;
  Ledger ledger_;
  Bits unshared_experts_;  // No other rank holds these.
  // How many collectives of the model's other ranks expect of this one, to judge by the last round.
  uint32_t usual_shared_collectives_;
  std::optional<OpenRound> open_;
  std::optional<TensorMover> no_sync_mover_;

  std::vector<c10::Stream> caller_streams_;
  // Where the last round published its gradients. Empty once it is finalized or a new step begins.
  std::optional<std::vector<c10::Stream>> closing_streams_;
  HoldReason last_hold_reason_ = HoldReason::kNone;
  bool is_capturing_ = false;
  Bits known_to_be_averaged_;  // Trainable when the module was wrapped, or named in a warning.
  std::vector<std::function<void()>> due_warnings_;
};

}  // namespace flexreduce
