#include "host/socket_channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <limits>

namespace flexreduce {
namespace {

constexpr char kGivingUp = '!';
constexpr char kNotice = '*';

SocketChannel::Notice decode_notice(const Bytes& payload, int peer) {
  const std::vector<int64_t> words = from_bytes<int64_t>(payload);
  const auto kind = static_cast<SocketChannel::Notice::Kind>(words.at(0));
  return {kind, words.at(1), words.at(2), peer, Wait::Clock::now()};
}

}  // namespace

SocketChannel::SocketChannel(Ranks members, const std::vector<int>& outgoing,
                             const std::vector<int>& incoming, WaitMonitor& monitor)
    : Channel(std::move(members)), monitor_(monitor), hops_(outgoing.size()), hop_(hops_) {
  const int size = ranks.size();
  for (size_t hop = 0; hop < hops_; ++hop) {
    links_.emplace_back(outgoing[hop], (ranks.rank + (1 << hop)) % size);
  }
  for (size_t hop = 0; hop < hops_; ++hop) {
    links_.emplace_back(incoming[hop], (ranks.rank + size - (1 << hop)) % size);
  }
}

void SocketChannel::begin() {
  hop_ = 0;
  if (!is_done()) outgoing(0).send(static_cast<char>(topic_), message_);
}

void SocketChannel::progress() {
  if (hop_ + 1 >= hops_) return;  // No peer is waiting for this rank to pass anything on.
  pump(std::chrono::milliseconds(0));
  take_hops();
}

bool SocketChannel::has_result() {
  pump(std::chrono::milliseconds(0));
  return take_what_has_come();
}

Bytes SocketChannel::end() {
  wait_for(std::numeric_limits<double>::infinity());
  return std::move(message_);
}

bool SocketChannel::wait_for(double seconds) {
  if (take_what_has_come()) return true;
  Wait wait(monitor_);
  do {
    if (wait.seconds() >= seconds) return false;
    wait.tick(is_done() ? -1 : incoming(hop_).peer);
    if (is_done() || incoming(hop_).frames.empty()) pump(Wait::kTick);
  } while (!take_what_has_come());
  return true;
}

// Returns whether the exchange is complete.
bool SocketChannel::take_what_has_come() {
  take_hops();
  if (!is_done() && incoming(hop_).closed_at) throw_lost(incoming(hop_));
  const auto is_sending = [](const Link& link) { return link.has_unsent(); };
  return is_done() && std::none_of(links_.begin(), links_.end(), is_sending);
}

void SocketChannel::take_hops() {
  while (!is_done() && !incoming(hop_).frames.empty()) {
    Link& link = incoming(hop_);
    if (link.frames.front().tag == kGivingUp) throw_lost(link);
    check_topic(link.frames.front().tag, link.peer);
    merge(topic_, message_, link.frames.front().payload);
    link.frames.pop_front();
    if (++hop_ < hops_) outgoing(hop_).send(static_cast<char>(topic_), message_);
  }
}

void SocketChannel::pump(std::chrono::milliseconds timeout) {
  std::vector<pollfd> watched;
  for (const Link& link : links_) {
    const short events = POLLIN | (link.has_unsent() ? POLLOUT : 0);
    watched.push_back({link.closed_at ? -1 : link.descriptor(), events, 0});
  }
  ::poll(watched.data(), watched.size(), static_cast<int>(timeout.count()));
  for (size_t at = 0; at < links_.size(); ++at) {
    Link& link = links_[at];
    if (watched[at].revents || link.descriptor() < 0) link.receive();
    link.flush();
    for (auto frame = link.frames.begin(); frame != link.frames.end();) {
      if (frame->tag == kNotice) notices.push_back(decode_notice(frame->payload, link.peer));
      frame = frame->tag == kNotice ? link.frames.erase(frame) : std::next(frame);
    }
  }
}

void SocketChannel::check_peers(std::chrono::milliseconds grace) {
  pump(std::chrono::milliseconds(0));
  for (const Link& link : links_) {
    const bool gave_up = !link.frames.empty() && link.frames.back().tag == kGivingUp;
    if (gave_up || (link.closed_at && Wait::Clock::now() - *link.closed_at >= grace)) {
      throw_lost(link);
    }
  }
}

bool SocketChannel::has_closed_link() const {
  std::vector<pollfd> watched;
  for (const Link& link : links_) watched.push_back({link.descriptor(), POLLRDHUP, 0});
  return ::poll(watched.data(), watched.size(), 0) > 0;
}

void SocketChannel::throw_lost(const Link& link) const {
  // A rank that gave up knows the first cause, which says more than its own leaving does.
  for (const Link& other : links_) {
    if (!other.frames.empty() && other.frames.back().tag == kGivingUp) {
      throw Fault(Fault::kLost, other.frames.back().payload);
    }
  }
  if (link.error == ETIMEDOUT || link.error == EHOSTUNREACH || link.error == ENETUNREACH) {
    throw Fault(Fault::kLost, ranks.name_of(link.peer) +
                                  " is gone: its host no longer answers, so it has lost power or "
                                  "its network. Restart the job from its last checkpoint");
  }
  throw Fault::rank_gone(ranks.name_of(link.peer), "its process has ended");
}

bool SocketChannel::is_behind_previous_rank() {
  pump(std::chrono::milliseconds(0));
  return hops_ > 0 && is_done() && !incoming(0).frames.empty() &&
         incoming(0).frames.front().tag != kGivingUp;
}

void SocketChannel::notify(Notice::Kind kind, int64_t value) {
  const Bytes payload = to_bytes(std::vector<int64_t>{kind, value, exchanges()});
  for (size_t hop = 0; hop < hops_; ++hop) outgoing(hop).send(kNotice, payload);
}

void SocketChannel::give_up(const std::string& reason) {
  for (Link& link : links_) {
    link.send(kGivingUp, reason);
    if (!link.has_unsent()) ::shutdown(link.descriptor(), SHUT_WR);
  }
}

}  // namespace flexreduce
