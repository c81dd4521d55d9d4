// Joins the parts: autograd's events drive a round, which moves gradients over a transport.
#pragma once

#include <thread>

#include "autograd/observer.h"
#include "gradients/tensor_mover.h"
#include "host/socket_channel.h"
#include "schedule/ledger.h"

namespace flexreduce {

// The Python side. None of these is called in a healthy, steady step.
class Owner {
 public:
  virtual ~Owner() = default;

  // Must give the reducer a channel.
  virtual void connect() = 0;
  // Returns a reason to give up, if there is one by now.
  virtual std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) = 0;
  // What is known of the ranks that the last wait was for.
  virtual std::string absentees(int64_t round) = 0;
  // Only after `notice_next_close`.
  virtual void round_closed() = 0;
  virtual void warn_bypassed(const std::string& parameter) = 0;
  virtual void warn_unfinished_backward() = 0;
  virtual void warn_unused_parameters() = 0;
  virtual void warn_shared_memory_full() = 0;
  [[noreturn]] virtual void raise(const Fault& fault) = 0;
};

struct Options {
  std::vector<int64_t> bucket_bytes;  // Empty to suit the transport.
  std::optional<c10::ScalarType> reduce_dtype;
  bool keeps_gradients_apart = false;
  bool lazy_bucket_allocation = false;
  int64_t unused_rounds = 0;  // When to tell the owner to look for unused parameters.
};

// Every public method is called with `mutex` held.
class Reducer final : public Observer, private WaitMonitor {
 public:
  // `slotted` are the positions of the parameters that are expected to get dense gradients.
  Reducer(const NamedTensors& parameters, const std::vector<int>& slotted, GroupPtr group,
          c10::Device home, Ranks ranks, Options options, std::unique_ptr<Owner> owner);

  void connect_sockets(const std::vector<int>& outgoing, const std::vector<int>& incoming);
  void connect_through_group();
  void note_one_host();
  // Every rank must choose the same transport before its next bucket is launched.
  void use_process_group();
  void use_shared_memory(int descriptor);
  void use_comm_hook(std::unique_ptr<c10d::CommHookInterface> hook);
  void watch_groups(const std::vector<GroupPtr>& groups) { foreign_.watch(groups); }
  void promise_equal_graphs() { are_graphs_promised_equal_ = true; }
  void set_divisor(double divisor) { divisor_ = divisor; }
  void update_parameters(const NamedTensors& parameters);

  // Completes a round whose backward raised and left it open. Comes before any other collective.
  void finish_failed_round();
  void begin_forward();
  // Follows new accumulators and streams, for the backward to come.
  void prepare_for_backward(bool is_capturing);
  // Makes the current streams follow the round that has just closed, or raises if none has.
  void finalize_backward();
  void forget_closed_round() { closing_streams_.reset(); }
  // A round with no backward. A shadow contributes zeros and receives nothing.
  void run_round(bool as_shadow);
  void notice_next_close() { is_close_awaited_ = true; }

  // True once between rounds, if all ranks' last forwards leave the module's buffers to be sent.
  bool take_buffer_turn() {
    return current_task() == kNoTask && std::exchange(are_buffers_due_, false);
  }
  void note_last_forward(bool wants_buffers) { wants_buffers_ = wants_buffers; }
  // Waits, watchfully, until every rank is about to broadcast the buffers.
  void wait_before_buffer_broadcast();
  // The least of the ranks' texts that is not empty.
  Bytes exchange_least(const Bytes& mine);
  // Ends this wrapper for good, and tells the peers why.
  void break_down(const std::string& reason) noexcept;

  Registry& registry() { return registry_; }
  const Ledger& ledger() const { return ledger_; }
  const char* transport() const { return transport_->name(); }
  const char* overlap_off() const { return overlap_off_; }

 private:
  struct OpenRound {
    OpenRound(TensorMover::Context context, Schedule& schedule, double divisor,
              std::vector<c10::Stream> streams)
        : mover(context, divisor, std::move(streams)), round(schedule, mover) {}

    TensorMover mover;
    Round round;
    uint8_t flags = 0;
    int64_t exchanges_before = 0;
  };

  void open_round(Opening opening) override;
  void expect(const std::vector<int>& awaited, HoldReason reason) override;
  void before_mark(int id) override;
  void after_mark(int id) override;
  void settle(int id) override;
  void close_round() override { finish_round(std::nullopt); }
  void fail_round() noexcept override;
  void bypassed(int id) override;
  void refuse_moved(int id, const std::string& was) override;
  void still_waiting(double seconds, int peer) override;

  bool are_foreign_collectives_safe() const;
  const char* explain_holding(HoldReason reason) const;
  void finish_round(std::optional<Fault> error);
  void record(const Outcome& outcome);
  void end_round();
  // For when the ranks are out of step, so that the group's collectives may never complete.
  void break_down_and_abort(const std::string& reason) noexcept;
  bool allocates_lazily() const;
  void use_transport(std::unique_ptr<Transport> transport);
  Policy policy() const;
  void apply_policy();
  void track_parameters();
  Fault own_failure() const;
  template <class Step>
  void communicate(Step&& step);
  Fault explain(const GroupError& error);

  const Ranks ranks_;
  const Options options_;
  const std::unique_ptr<Owner> owner_;
  Registry registry_;
  Group group_;
  ForeignWatch foreign_;
  std::unique_ptr<Transport> transport_;
  bool is_one_host_ = false;
  Schedule schedule_;
  Buffers buffers_;
  Ledger ledger_;
  std::unique_ptr<Channel> channel_;
  SocketChannel* sockets_ = nullptr;  // The channel, if it is one.
  std::optional<OpenRound> open_;
  bool has_failed_round_ = false;  // `open_` is waiting for `finish_failed_round`.
  std::optional<std::string> breakdown_;

  double divisor_;
  std::thread::id caller_thread_;
  std::vector<c10::Stream> caller_streams_;
  // Where the last round published its gradients. Empty once it is finalized or a new step begins.
  std::optional<std::vector<c10::Stream>> closing_streams_;
  const char* overlap_off_ = nullptr;
  bool are_graphs_promised_equal_ = false;
  bool is_capturing_ = false;
  bool is_close_awaited_ = false;
  bool wants_buffers_ = true;
  bool are_buffers_due_ = true;
  bool should_warn_of_bypass_ = true;
};

}  // namespace flexreduce
