// Exchanges by dissemination. In hop k a rank sends what it has merged so far to the rank 2^k
// after it, and merges what comes from the rank 2^k before it. After ceil(log2 N) hops every
// message has reached every rank. There is no thread: hops advance inside calls.
#pragma once

#include "host/link.h"
#include "schedule/channel.h"

namespace flexreduce {

class SocketChannel final : public Channel {
 public:
  // A message to the neighbours that belongs to no exchange.
  struct Notice {
    enum Kind { kDropped, kFailure, kProgress };

    Kind kind;
    // The wrapper's number, the count of the model's collectives, or how many ranks the news has
    // passed through.
    int64_t value;
    int64_t exchanges;  // How many the sender's channel had seen.
    int peer;
    Wait::Clock::time_point arrival;
  };

  // Takes ownership of one connected socket for each hop in each direction.
  SocketChannel(Ranks ranks, const std::vector<int>& outgoing, const std::vector<int>& incoming,
                WaitMonitor& monitor);

  void progress() override;
  bool has_result() override;
  bool wait_for(double seconds) override;
  bool is_apart_from_group() const override { return true; }

  // Throws if a peer has given up, or has been gone for `grace`. A peer that has its result may
  // leave while this rank is still receiving, so a closed link is not at once a fault.
  void check_peers(std::chrono::milliseconds grace);
  // It reads nothing from the sockets, so any thread may call it.
  bool has_closed_link() const;
  // Tells the neighbours, who tell theirs, that this rank will not go on. Their links then count as
  // closed.
  void give_up(const std::string& reason);
  void notify(Notice::Kind kind, int64_t value);
  // These compare this rank with the one before it, whose message is the first that it takes.
  bool is_ahead_of_previous_rank() const { return hop_ == 0 && !is_done(); }
  bool is_behind_previous_rank();

  // Those that have arrived by the last call that read the sockets. The reader removes them.
  std::vector<Notice> notices;

 private:
  void begin() override;
  Bytes end() override;
  void pump(std::chrono::milliseconds timeout);
  bool take_what_has_come();
  void take_hops();
  [[noreturn]] void throw_lost(const Link& link) const;
  bool is_done() const { return hop_ == hops_; }
  Link& outgoing(size_t hop) { return links_[hop]; }
  Link& incoming(size_t hop) { return links_[hops_ + hop]; }

  WaitMonitor& monitor_;
  const size_t hops_;
  std::deque<Link> links_;
  size_t hop_;
};

}  // namespace flexreduce
