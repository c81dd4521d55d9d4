// What the wrappers of one process group share: the host channel, and the state of the job.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "host/collectives_in_flight.h"
#include "host/group.h"
#include "host/socket_channel.h"
#include "timing/step_timer.h"

namespace flexreduce {

class Connection final : public WaitMonitor {
 public:
  // The wrapper on whose behalf the connection is used.
  class Client : public WaitMonitor {
   public:
    // What is known of the ranks that the last wait was for.
    virtual std::string describe_absent_ranks() = 0;
  };

  explicit Connection(Ranks ranks);
  ~Connection() override;

  void connect_sockets(const std::vector<int>& outgoing, const std::vector<int>& incoming);
  void connect_through_group(GroupPtr group, c10::Device comm_device);
  bool is_connected() const { return channel_ != nullptr; }
  Channel& channel() { return *channel_; }
  int64_t exchanges() const { return channel_ ? channel_->exchanges() : 0; }

  // The totals when a round last closed, so that the next one in a backward counts only its own.
  int64_t exchanges_at_last_close = 0;
  double seconds_waited_at_last_close = 0;

  // Runs a step that involves other ranks. A Fault that all of them share leaves them in step.
  // After any other error they are not, so the peers are told, and no later step runs.
  void run(Client& client, c10::function_ref<void()> step);
  // Whether this thread is inside `run`, so that a collective is ours and not the model's.
  static bool is_used_by_this_thread();

  // Blocks the host until the device has run all that is in flight. For use inside `run`.
  void wait_for_collectives_in_flight();
  // Whether a neighbour has ended or given up. It needs no mutex once the connection is open.
  bool has_closed_link() const { return sockets_ && sockets_->has_closed_link(); }

  // Notes the thread that runs the training loop of this group's wrappers.
  void note_training_thread() { training_thread_ = std::this_thread::get_id(); }
  bool is_training_thread() const { return training_thread_.load() == std::this_thread::get_id(); }

  // How far this rank has come in the communication that all ranks of the group share: the
  // exchanges on the host channel, and the user's own collectives since the last of those. Ranks
  // that are in step have the same position, so a smaller one shows who is holding up the others.
  // Like the next method, it needs no mutex once the connection is open.
  std::pair<int64_t, int64_t> position();
  // The user is issuing a collective that all of this group's ranks take part in.
  void note_user_collective();

  // Gives a wrapper its number. Every rank calls this for its wrappers in the same order.
  int add_wrapper() { return ++wrapper_count_; }
  int wrapper_count() const { return wrapper_count_; }

  // These tell the neighbours what they could otherwise only learn from the timeout.
  void announce_dropped(int wrapper);
  void announce_failure(uint32_t collectives);
  // This rank is busy with forwards that need no other rank, so a wait for it is not a stall.
  void announce_progress();
  // Throws if a neighbour has dropped this wrapper.
  void check_not_dropped(int wrapper) const;
  // Throws if a neighbour's backward has raised before it had issued this many of the model's own
  // collectives. This rank's backward began when the channel had seen `first_exchange` exchanges.
  void check_no_failure_before(uint32_t collectives, int64_t first_exchange);
  // The same check for another thread, since the model may be blocked behind its collective on a
  // device. It returns the error's text, and does nothing while the mutex is taken.
  std::optional<std::string> find_failure_before_model_collective();

  // Guards this object and the reducers that use it. Nobody may wait for it with the GIL held.
  std::recursive_mutex mutex;
  const Ranks ranks;
  CollectivesInFlight in_flight;
  // The arguments of `check_no_failure_before`, as of the model's latest collective in the open
  // round.
  std::optional<std::pair<uint32_t, int64_t>> latest_model_collective;
  // On some rank, as of the latest round or new wrapper on the group. All ranks have the same
  // value.
  bool has_several_wrappers = false;

  // Whether a rank may wait for a turn in the middle of backward. If the ranks have no shared count
  // of the model's communication, a peer may be blocked in that, and waiting for this rank.
  bool allows_turns_in_backward() const { return rounds_until_turns_ == 0; }
  void note_round(bool has_shared_count) {
    rounds_until_turns_ =
        has_shared_count ? std::max(rounds_until_turns_ - 1, 0) : kRoundsWithoutTurnsInBackward;
  }

 private:
  // Wrappers may take their rounds in rotation, so what one has found lasts through the others'.
  static constexpr int kRoundsWithoutTurnsInBackward = 16;

  void still_waiting(double seconds, int peer) override;
  void wait_began() override { StepTimer::begin_blocked(); }
  void wait_ended() override { StepTimer::end_blocked(); }
  void pass_on_progress();
  void check_same_group_as_previous_rank();
  void check_not_aborted();
  Fault explain(const GroupError& error);
  void break_down(const std::string& reason) noexcept;

  std::unique_ptr<Channel> channel_;
  SocketChannel* sockets_ = nullptr;  // The channel, if it is one.
  Client* client_ = nullptr;
  std::atomic<std::thread::id> training_thread_ = std::this_thread::get_id();
  Wait::Clock::time_point progress_announced_at_;
  Wait::Clock::time_point progress_heard_at_;
  std::mutex position_mutex_;  // The thread that reads the position must not wait for `mutex`.
  std::pair<int64_t, int64_t> position_;
  int wrapper_count_ = 0;
  int rounds_until_turns_ = 1;
  std::optional<std::string> breakdown_;
};

}  // namespace flexreduce
