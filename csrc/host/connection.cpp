#include "host/connection.h"

#include <c10/util/ScopeExit.h>

#include <set>

#include "host/group_channel.h"
#include "host/interrupt.h"

namespace flexreduce {
namespace {

// A peer that has its result may leave while this rank is still receiving.
constexpr std::chrono::seconds kGraceForLeavers{3};
// A shorter wait is left to finish, so that Ctrl-C in a healthy job leaves its group usable.
constexpr double kSecondsBeforeInterrupting = 2;

// A peer's messages on two sockets may arrive out of order, but not by this much.
constexpr double kSecondsBeforeComparingGroups = 3;

constexpr std::chrono::seconds kTimeBetweenSignsOfProgress{1};

using Notice = SocketChannel::Notice;

thread_local int running_steps = 0;

// These are never destroyed, since Python may free a connection after the statics.
auto& connections_mutex = *new std::mutex;
auto& all_connections = *new std::set<Connection*>;

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

Connection::Connection(Ranks ranks) : ranks(std::move(ranks)) {
  const std::lock_guard lock(connections_mutex);
  all_connections.insert(this);
}

Connection::~Connection() {
  const std::lock_guard lock(connections_mutex);
  all_connections.erase(this);
}

void Connection::connect_sockets(const std::vector<int>& outgoing,
                                 const std::vector<int>& incoming) {
  auto sockets = std::make_unique<SocketChannel>(ranks, outgoing, incoming, *this);
  sockets_ = sockets.get();
  channel_ = std::move(sockets);
}

void Connection::connect_through_group(GroupPtr group, c10::Device comm_device) {
  channel_ = std::make_unique<GroupChannel>(ranks, Group(std::move(group), comm_device, *this));
}

std::pair<int64_t, int64_t> Connection::position() {
  const std::lock_guard lock(position_mutex_);
  if (const int64_t now = exchanges(); now != position_.first) position_ = {now, 0};
  return position_;
}

void Connection::note_user_collective() {
  const std::lock_guard lock(position_mutex_);
  const int64_t now = exchanges();
  position_ = {now, now == position_.first ? position_.second + 1 : 1};
}

bool Connection::is_used_by_this_thread() { return running_steps > 0; }

void Connection::run(Client& client, c10::function_ref<void()> step) {
  if (breakdown_) throw Fault(Fault::kLost, "this wrapper cannot go on, since " + *breakdown_);
  Client* const outer_client = std::exchange(client_, &client);
  ++running_steps;
  const auto restore = c10::make_scope_exit([&] {
    client_ = outer_client;
    --running_steps;
  });
  try {
    // Once the groups have been aborted, that is the cause of whatever else happens.
    check_not_aborted();
    try {
      step();
    } catch (...) {
      check_not_aborted();
      throw;
    }
    check_not_aborted();
  } catch (const Fault& fault) {
    if (fault.kind == Fault::kLost) break_down(fault.what());
    throw;
  } catch (const GroupError& error) {
    const Fault fault = explain(error);
    break_down(fault.what());
    throw fault;
  } catch (const std::exception& error) {
    break_down(ranks.my_name() + " stopped while synchronising: " + first_line(error.what()));
    throw;
  }
}

void Connection::check_not_aborted() {
  const std::optional<std::string> reason = in_flight.abort_reason();
  if (!reason) return;
  if (sockets_) sockets_->check_peers(std::chrono::seconds(0));  // They can say who was lost first.
  throw Fault(Fault::kLost, *reason);
}

void Connection::wait_for_collectives_in_flight() {
  for (Wait wait(*this); in_flight.oldest_incomplete(); wait.tick()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Fault Connection::explain(const GroupError& error) {
  try {
    // The group may hear of a death a moment before the channel does.
    for (int tick = 0; sockets_ && tick < 20; ++tick) {
      sockets_->check_peers(std::chrono::seconds(0));
      std::this_thread::sleep_for(Wait::kTick);
    }
  } catch (const Fault& fault) {
    return fault;
  }
  const std::string failure = "a collective failed on " + ranks.my_name();
  try {
    return {Fault::kLost, c10::str(failure, ": ", client_->describe_absent_ranks(),
                                   ". The backend said: ", error.what())};
  } catch (...) {  // That call enters Python, where Ctrl-C may be waiting.
    break_down(failure);
    throw;
  }
}

void Connection::break_down(const std::string& reason) noexcept {
  if (breakdown_) return;
  breakdown_ = reason;
  if (sockets_) sockets_->give_up(reason);
  in_flight.abort_groups();
}

void Connection::still_waiting(double seconds, int peer) {
  const bool is_interrupted = InterruptWatch::has_seen_interrupt();
  TORCH_CHECK(!is_interrupted || seconds < kSecondsBeforeInterrupting, "KeyboardInterrupt");
  check_not_aborted();
  if (sockets_) sockets_->check_peers(kGraceForLeavers);
  // The wait may be for a rank that first needs this one to pass a message on.
  if (channel_ && channel_->is_running()) channel_->progress();
  if (seconds >= kSecondsBeforeComparingGroups) check_same_group_as_previous_rank();
  pass_on_progress();
  const std::chrono::duration<double> since_progress = Wait::Clock::now() - progress_heard_at_;
  client_->still_waiting(std::min(seconds, since_progress.count()), peer);
}

// Nothing orders the wrappers of different process groups. If this rank waits in one group while
// the previous rank waits in another, with the same ranks and training thread, they are deadlocked.
void Connection::check_same_group_as_previous_rank() {
  if (!sockets_ || !sockets_->is_ahead_of_previous_rank()) return;
  const std::lock_guard list_lock(connections_mutex);
  for (Connection* other : all_connections) {
    if (other == this || other->ranks.global_ranks != ranks.global_ranks ||
        other->training_thread_.load() != training_thread_.load()) {
      continue;
    }
    const std::unique_lock lock(other->mutex, std::try_to_lock);
    if (!lock || !other->sockets_ || !other->sockets_->is_behind_previous_rank()) continue;
    const std::string reason =
        c10::str("the ranks are out of step: ", ranks.my_name(), " and ",
                 ranks.name_of((ranks.rank + ranks.size() - 1) % ranks.size()),
                 " are waiting in wrappers that use different process groups. Give the wrappers "
                 "one group, or use them in the order of their construction on every rank");
    other->sockets_->give_up(reason);
    throw Fault(Fault::kLost, reason);
  }
}

void Connection::announce_dropped(int wrapper) {
  if (sockets_ && !breakdown_) sockets_->notify(Notice::kDropped, wrapper);
}

void Connection::announce_failure(uint32_t collectives) {
  if (sockets_) sockets_->notify(Notice::kFailure, collectives);
}

void Connection::announce_progress() {
  if (!sockets_ || Wait::Clock::now() - progress_announced_at_ < kTimeBetweenSignsOfProgress)
    return;
  progress_announced_at_ = Wait::Clock::now();
  pass_on_progress();
  sockets_->notify(Notice::kProgress, 0);
}

// Every rank is within log2(N) steps from neighbour to neighbour, so the news goes no further.
void Connection::pass_on_progress() {
  if (!sockets_) return;
  std::vector<Notice>& notices = sockets_->notices;
  std::optional<int64_t> nearest;
  for (auto notice = notices.begin(); notice != notices.end();) {
    const bool is_progress = notice->kind == Notice::kProgress;
    if (is_progress && (!nearest || notice->value < *nearest)) nearest = notice->value;
    notice = is_progress ? notices.erase(notice) : std::next(notice);
  }
  if (!nearest) return;
  progress_heard_at_ = Wait::Clock::now();
  if (int64_t{1} << ++*nearest < ranks.size()) sockets_->notify(Notice::kProgress, *nearest);
}

void Connection::check_not_dropped(int wrapper) const {
  if (!sockets_) return;
  for (const Notice& notice : sockets_->notices) {
    if (notice.kind == Notice::kDropped && notice.value == wrapper &&
        Wait::Clock::now() - notice.arrival >= kGraceForLeavers) {
      throw Fault::rank_gone(ranks.name_of(notice.peer), "it has dropped its wrapper");
    }
  }
}

void Connection::check_no_failure_before(uint32_t collectives, int64_t first_exchange) {
  if (!sockets_) return;
  std::vector<Notice>& notices = sockets_->notices;
  for (auto notice = notices.begin(); notice != notices.end();) {
    // A failed round ends with an exchange, so an older count belongs to an earlier backward.
    const bool is_outdated = notice->kind == Notice::kFailure && notice->exchanges < first_exchange;
    if (notice->kind == Notice::kFailure && !is_outdated && notice->value < collectives) {
      throw Fault::collective_left_unmatched(ranks.name_of(notice->peer));
    }
    notice = is_outdated ? notices.erase(notice) : std::next(notice);
  }
}

std::optional<std::string> Connection::find_failure_before_model_collective() {
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock || !sockets_ || !latest_model_collective) return std::nullopt;
  try {
    sockets_->check_peers(kGraceForLeavers);
    check_no_failure_before(latest_model_collective->first, latest_model_collective->second);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return std::nullopt;
}

}  // namespace flexreduce
