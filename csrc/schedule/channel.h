// Small messages between the ranks' hosts. An *exchange* takes one message from every rank and
// gives all of them the same merge of those messages.
#pragma once

#include <atomic>
#include <cstring>
#include <optional>
#include <vector>

#include "schedule/bits.h"
#include "schedule/fault.h"

namespace flexreduce {

// What an exchange is for, which also says how it merges. Every merge is commutative, associative
// and idempotent, so a message may reach a rank by several paths.
enum class Topic : char {
  kTurn = 't',      // Bitwise OR.
  kPlan = 'p',      // Bitwise OR.
  kDetail = 'd',    // Bitwise OR.
  kClose = 'c',     // As MaximaAndBits.
  kGreatest = 'g',  // As MaximaAndBits.
  kFirst = 'f',     // The least message that is not empty.
  kLines = 'l',     // The union of lines, sorted.
};

// A message whose numbers merge to the greatest at each position, and whose bits are ORed.
struct MaximaAndBits {
  Bytes encode() const;
  static MaximaAndBits decode(const Bytes& message);

  std::vector<uint64_t> maxima;
  Bits bits;
};

void merge(Topic topic, Bytes& mine, const Bytes& theirs);
void merge_maxima(std::vector<uint64_t>& mine, const std::vector<uint64_t>& theirs);
std::vector<std::string> split_lines(const Bytes& text);

// The ranks of a group. Messages name them by their global rank, which is the one that users know.
struct Ranks {
  int rank;
  std::vector<int> global_ranks;

  int size() const { return static_cast<int>(global_ranks.size()); }
  std::string name_of(int member) const { return "rank " + std::to_string(global_ranks[member]); }
  std::string my_name() const { return name_of(rank); }
};

class Channel {
 public:
  virtual ~Channel() = default;

  // One exchange runs at a time. `start` and `progress` never wait for a peer.
  void start(Topic topic, Bytes mine) {
    ++started_;
    topic_ = topic;
    message_ = std::move(mine);
    begin();
  }
  virtual void progress() {}
  // Whether waiting longer would not make `finish` any quicker. It does not wait either.
  virtual bool has_result() { return true; }
  Bytes finish() {
    ++finished_;
    return end();
  }
  // Returns false if `finish` would still have to wait after this long.
  virtual bool wait_for(double /*seconds*/) { return true; }
  // Whether an exchange has been started, and nothing is waiting for it yet.
  bool is_running() const { return started_ > finished_; }
  // False if an exchange is itself a collective, whose place among the others must be agreed.
  virtual bool is_apart_from_group() const = 0;

  Bytes exchange(Topic topic, Bytes mine) {
    start(topic, std::move(mine));
    return finish();
  }

  // The text of the lowest rank that has one.
  std::optional<Bytes> from_lowest_rank(const std::optional<Bytes>& mine);
  // The name of the lowest rank on which this is true. There must be one.
  std::string lowest_rank_where(bool is_true);
  std::optional<Fault> fault_of_lowest_rank(const std::optional<Fault>& mine);
  uint32_t greatest(uint32_t mine);

  int64_t exchanges() const { return started_; }

  const Ranks ranks;

 protected:
  explicit Channel(Ranks ranks) : ranks(std::move(ranks)) {}

  // Throws unless a peer's message belongs to the same kind of exchange as ours.
  void check_topic(char tag, int peer) const;

  // Of the latest exchange. The message begins as this rank's own.
  Topic topic_ = Topic::kClose;
  Bytes message_;

 private:
  virtual void begin() {}
  virtual Bytes end() = 0;

  std::atomic<int64_t> started_ = 0;  // Any thread may read it.
  int64_t finished_ = 0;
};

template <class Number>
Bytes to_bytes(const std::vector<Number>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

template <class Number>
std::vector<Number> from_bytes(std::string_view bytes) {
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  if (!numbers.empty()) std::memcpy(numbers.data(), bytes.data(), numbers.size() * sizeof(Number));
  return numbers;
}

}  // namespace flexreduce
