#include "schedule/channel.h"

#include <set>

#include "schedule/fault.h"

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

void merge(Topic topic, Bytes& mine, const Bytes& theirs) {
  if (topic == Topic::kFirst) {
    if (mine.empty() || (!theirs.empty() && theirs < mine)) mine = theirs;
  } else if (topic == Topic::kLines) {
    const std::vector<std::string> lines = split_lines(mine + theirs);
    mine.clear();
    for (const std::string& line : std::set(lines.begin(), lines.end())) mine += line + '\n';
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

void Channel::check_topic(Topic mine, char theirs, int peer) const {
  if (static_cast<char>(mine) == theirs) return;
  const auto activity = [](char topic) -> std::string {
    return topic == static_cast<char>(Topic::kBuffers) ? "starting a forward"
                                                       : "synchronising gradients";
  };
  throw Fault(Fault::kLost,
              "the ranks are out of step: this rank is " + activity(static_cast<char>(mine)) +
                  " while " + ranks.name_of(peer) + " is " + activity(theirs) +
                  ". Every rank must run the same number of synchronising backwards: a rank that "
                  "skips one calls sync_gradients(), and an extra one belongs under no_sync()");
}

}  // namespace flexreduce
