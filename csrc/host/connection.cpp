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

thread_local int running_steps = 0;

struct ConnectionList {
  // It is never destroyed, since Python may free a connection after the statics.
  static ConnectionList& get() {
    static auto* const list = new ConnectionList;
    return *list;
  }

  std::mutex mutex;
  std::set<Connection*> connections;
};

struct Announcement {
  enum Kind : int64_t { kDropped, kFailure };

  Kind kind;
  int64_t value;      // The wrapper's number, or the count of the model's own collectives.
  int64_t exchanges;  // How many the sender's channel had seen.
};

Announcement announcement_in(const SocketChannel::Notice& notice) {
  return from_bytes<Announcement>(notice.payload).at(0);
}

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

Connection::Connection(Ranks ranks) : ranks(std::move(ranks)) {
  const std::lock_guard lock(ConnectionList::get().mutex);
  ConnectionList::get().connections.insert(this);
}

Connection::~Connection() {
  const std::lock_guard lock(ConnectionList::get().mutex);
  ConnectionList::get().connections.erase(this);
}

void Connection::connect_sockets(const std::vector<int>& outgoing,
                                 const std::vector<int>& incoming) {
  auto sockets = std::make_unique<SocketChannel>(ranks, outgoing, incoming, *this);
  sockets_ = sockets.get();
  channel_ = std::move(sockets);
}

void Connection::connect_through_group(GroupPtr group, c10::Device home) {
  channel_ = std::make_unique<GroupChannel>(ranks, Group(std::move(group), home, *this));
}

int Connection::add_wrapper() {
  has_several_wrappers = true;  // Until a round shows otherwise.
  return ++wrapper_count_;
}

bool Connection::is_used_by_this_thread() { return running_steps > 0; }

void Connection::run(User& user, c10::function_ref<void()> step) {
  if (breakdown_) throw Fault(Fault::kLost, "this wrapper cannot go on, since " + *breakdown_);
  User* const outer_user = std::exchange(user_, &user);
  ++running_steps;
  const auto restore = c10::make_scope_exit([&] {
    user_ = outer_user;
    --running_steps;
  });
  try {
    step();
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
  return {Fault::kLost,
          c10::str("a collective failed on ", ranks.my_name(), ": ", user_->describe_absent_ranks(),
                   ". The backend said: ", error.what())};
}

void Connection::break_down(const std::string& reason) noexcept {
  if (breakdown_) return;
  breakdown_ = reason;
  if (sockets_) sockets_->give_up(reason);
  user_->abort_group();
}

void Connection::still_waiting(double seconds, int peer) {
  const bool is_interrupted = InterruptWatch::has_seen_interrupt();
  TORCH_CHECK(!is_interrupted || seconds < kSecondsBeforeInterrupting, "KeyboardInterrupt");
  if (sockets_) sockets_->check_peers(kGraceForLeavers);
  // The wait may be for a rank that first needs this one to pass a message on.
  if (channel_ && channel_->is_running()) channel_->progress();
  if (seconds >= kSecondsBeforeComparingGroups) check_same_group_as_previous_rank();
  user_->still_waiting(seconds, peer);
}

// Groups take no turns with each other. If two have the same ranks and the same training loop, and
// two ranks each wait in another of them, neither wait can ever end.
void Connection::check_same_group_as_previous_rank() {
  if (!sockets_ || !sockets_->is_ahead_of_previous_rank()) return;
  const std::lock_guard list_lock(ConnectionList::get().mutex);
  for (Connection* other : ConnectionList::get().connections) {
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
  const Announcement news{Announcement::kDropped, wrapper, exchanges()};
  if (sockets_ && !breakdown_) sockets_->notify(to_bytes(std::vector{news}));
}

void Connection::announce_failure(uint32_t collectives) {
  const Announcement news{Announcement::kFailure, collectives, exchanges()};
  if (sockets_) sockets_->notify(to_bytes(std::vector{news}));
}

void Connection::check_not_dropped(int wrapper) const {
  if (!sockets_) return;
  for (const SocketChannel::Notice& notice : sockets_->notices) {
    const Announcement news = announcement_in(notice);
    if (news.kind == Announcement::kDropped && news.value == wrapper &&
        Wait::Clock::now() - notice.arrival >= kGraceForLeavers) {
      throw Fault::rank_gone(ranks.name_of(notice.peer), "it has dropped its wrapper");
    }
  }
}

void Connection::check_no_failure_before(uint32_t collectives, int64_t first_exchange) {
  if (!sockets_) return;
  std::vector<SocketChannel::Notice>& notices = sockets_->notices;
  for (auto notice = notices.begin(); notice != notices.end();) {
    const Announcement news = announcement_in(*notice);
    // A failed round ends with an exchange, so an older count belongs to an earlier backward.
    const bool is_outdated = news.kind == Announcement::kFailure && news.exchanges < first_exchange;
    if (news.kind == Announcement::kFailure && !is_outdated && news.value < collectives) {
      throw Fault::collective_left_unmatched(ranks.name_of(notice->peer));
    }
    notice = is_outdated ? notices.erase(notice) : std::next(notice);
  }
}

}  // namespace flexreduce
