#include "schedule/close_message.h"

#include "schedule/channel.h"

namespace flexreduce {
namespace {

constexpr Bits CloseMessage::* kSetsOfClose[] = {
    &CloseMessage::sent,   &CloseMessage::accumulated, &CloseMessage::leftover,
    &CloseMessage::sparse, &CloseMessage::looked_up,   &CloseMessage::only_rows};
constexpr size_t kFixedNumbers = 7;

}  // namespace

// The least of some numbers is the complement of the greatest of their complements. Two lists of
// any length follow the fixed numbers in turns: the buckets' times, and each rank's checksums.
Bytes CloseMessage::encode(size_t parameters, int rank) const {
  MaximaAndBits encoded;
  encoded.maxima = {
      ~least_graph_hash,   greatest_graph_hash, collectives,    ~collectives_before_failure,
      ~fewest_collectives, experts_sent.size(), ready_at.size()};
  const auto put = [&](size_t at, uint64_t value) {
    if (value == 0) return;
    encoded.maxima.resize(std::max(encoded.maxima.size(), kFixedNumbers + at + 1));
    encoded.maxima[kFixedNumbers + at] = value;
  };
  for (size_t bucket = 0; bucket < ready_at.size(); ++bucket) put(2 * bucket, ready_at[bucket]);
  put(2 * rank + 1, uint64_t{checksums.of_counts} << 32 | checksums.of_times);
  Bytes sets = to_bytes(std::vector{flags});
  for (const auto set : kSetsOfClose) sets += (this->*set).padded(parameters);
  // This drops trailing zeros, which most sets usually are.
  encoded.bits = Bits(sets + experts_sent + experts_leftover + holders);
  return encoded.encode();
}

CloseMessage CloseMessage::decode(const Bytes& bytes, size_t parameters) {
  const MaximaAndBits encoded = MaximaAndBits::decode(bytes);
  const auto word = [&](size_t at) { return static_cast<uint32_t>(encoded.maxima[at]); };
  CloseMessage message;
  message.least_graph_hash = ~word(0);
  message.greatest_graph_hash = word(1);
  message.collectives = word(2);
  message.collectives_before_failure = ~word(3);
  message.fewest_collectives = ~word(4);
  const size_t experts = word(5);
  message.ready_at.resize(word(6));
  for (size_t at = 0; kFixedNumbers + at < encoded.maxima.size(); ++at) {
    const uint64_t value = encoded.maxima[kFixedNumbers + at];
    if (at % 2) {
      message.checksums.of_counts += static_cast<uint32_t>(value >> 32);
      message.checksums.of_times += static_cast<uint32_t>(value);
    } else if (value != 0) {
      message.ready_at[at / 2] = value;
    }
  }

  const size_t width = (parameters + 7) / 8;
  Bytes sets = encoded.bits.bytes();
  sets.resize(
      std::max(sets.size(), sizeof message.flags + std::size(kSetsOfClose) * width + 2 * experts));
  std::memcpy(&message.flags, sets.data(), sizeof message.flags);
  size_t at = sizeof message.flags;
  for (const auto set : kSetsOfClose) {
    message.*set = Bits(std::string_view(sets).substr(at, width));
    at += width;
  }
  message.experts_sent = sets.substr(at, experts);
  message.experts_leftover = sets.substr(at + experts, experts);
  message.holders = sets.substr(at + 2 * experts);
  return message;
}

}  // namespace flexreduce
