#include "schedule/channel.h"

#include <set>

namespace flexreduce {

std::vector<std::string> split_lines(const Bytes& text) {
  std::vector<std::string> lines;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find('\n', start), text.size());
    lines.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return lines;
}

Bytes MaximaAndBits::encode() const {
  return to_bytes(std::vector{static_cast<uint32_t>(maxima.size())}) + to_bytes(maxima) +
         bits.bytes();
}

MaximaAndBits MaximaAndBits::decode(const Bytes& message) {
  constexpr size_t kHeader = sizeof(uint32_t);
  const std::string_view all = message;
  const size_t length = sizeof(uint64_t) * from_bytes<uint32_t>(all.substr(0, kHeader)).at(0);
  return {from_bytes<uint64_t>(all.substr(kHeader, length)), Bits(all.substr(kHeader + length))};
}

void merge_maxima(std::vector<uint64_t>& mine, const std::vector<uint64_t>& theirs) {
  if (mine.size() < theirs.size()) mine.resize(theirs.size());
  for (size_t at = 0; at < theirs.size(); ++at) mine[at] = std::max(mine[at], theirs[at]);
}

void merge(Topic topic, Bytes& mine, const Bytes& theirs) {
  if (topic == Topic::kLines) {
    const std::vector<std::string> lines = split_lines(mine + theirs);
    mine.clear();
    for (const std::string& line : std::set(lines.begin(), lines.end())) mine += line + '\n';
  } else if (mine.empty()) {
    mine = theirs;
  } else if (topic == Topic::kFirst) {
    if (!theirs.empty() && theirs < mine) mine = theirs;
  } else if (topic == Topic::kClose || topic == Topic::kGreatest) {
    MaximaAndBits merged = MaximaAndBits::decode(mine);
    const MaximaAndBits other = MaximaAndBits::decode(theirs);
    merge_maxima(merged.maxima, other.maxima);
    merged.bits = merged.bits | other.bits;
    mine = merged.encode();
  } else {
    if (mine.size() < theirs.size()) mine.resize(theirs.size());
    for (size_t at = 0; at < theirs.size(); ++at) mine[at] |= theirs[at];
  }
}

std::optional<Bytes> Channel::from_lowest_rank(const std::optional<Bytes>& mine) {
  Bytes message;
  if (mine) {
    for (int shift = 24; shift >= 0; shift -= 8) message += static_cast<char>(ranks.rank >> shift);
    message += *mine;
  }
  message = exchange(Topic::kFirst, std::move(message));
  if (message.empty()) return std::nullopt;
  return message.substr(4);
}

std::string Channel::lowest_rank_where(bool is_true) {
  return *from_lowest_rank(is_true ? std::optional(ranks.my_name()) : std::nullopt);
}

std::optional<Fault> Channel::fault_of_lowest_rank(const std::optional<Fault>& mine) {
  std::optional<Bytes> text;
  if (mine) text = static_cast<char>(mine->kind) + Bytes(mine->what());
  text = from_lowest_rank(text);
  if (!text) return std::nullopt;
  return Fault(static_cast<Fault::Kind>(text->front()), text->substr(1));
}

uint32_t Channel::greatest(uint32_t mine) {
  const Bytes merged = exchange(Topic::kGreatest, MaximaAndBits{{mine}, {}}.encode());
  return static_cast<uint32_t>(MaximaAndBits::decode(merged).maxima[0]);
}

void Channel::check_topic(char tag, int peer) const {
  const Topic mine = topic_, theirs = static_cast<Topic>(tag);
  if (mine == theirs) return;
  // The rank that is closing will never issue the collective that the other is about to.
  if (std::set{mine, theirs} == std::set{Topic::kGreatest, Topic::kClose}) {
    const std::string closing = mine == Topic::kClose ? ranks.my_name() : ranks.name_of(peer);
    throw Fault::collective_left_unmatched(closing + ", or ended there,");
  }
  const auto activity = [](Topic topic) -> std::string {
    switch (topic) {
      case Topic::kTurn:
        return "starting a forward, a round of another wrapper or a join()";
      case Topic::kPlan:
        return "beginning to synchronise gradients";
      case Topic::kClose:
        return "synchronising gradients";
      default:
        return "comparing parameters, buffers or errors (as in accumulate(), diagnose() or "
               "check_replicas(), which every rank must call)";
    }
  };
  throw Fault(Fault::kLost,
              "the ranks are out of step: this rank is " + activity(mine) + " while " +
                  ranks.name_of(peer) + " is " + activity(theirs) +
                  ". Every rank must run the same number of synchronising backwards: a rank that "
                  "skips one calls sync_gradients(), and an extra one belongs under no_sync()");
}

}  // namespace flexreduce
