#include "schedule/close_message.h"

#include "schedule/channel.h"

namespace flexreduce {
namespace {

constexpr Bits CloseMessage::* kSetsOfClose[] = {
    &CloseMessage::sent,   &CloseMessage::accumulated, &CloseMessage::leftover,
    &CloseMessage::sparse, &CloseMessage::looked_up,   &CloseMessage::only_rows};

}  // namespace

// The least of some numbers is the complement of the greatest of their complements.
Bytes CloseMessage::encode(size_t parameters) const {
  MaximaAndBits encoded;
  encoded.maxima = {~least_graph_hash, greatest_graph_hash, collectives,
                    ~collectives_before_failure, ~fewest_collectives};
  encoded.maxima.insert(encoded.maxima.end(), ready_at.begin(), ready_at.end());
  Bytes sets = to_bytes(std::vector{flags});
  for (const auto set : kSetsOfClose) sets += (this->*set).padded(parameters);
  encoded.bits = Bits(sets + holders);  // This drops trailing zeros, which most sets usually are.
  return encoded.encode();
}

CloseMessage CloseMessage::decode(const Bytes& bytes, size_t parameters) {
  const MaximaAndBits encoded = MaximaAndBits::decode(bytes);
  CloseMessage message;
  message.least_graph_hash = ~encoded.maxima[0];
  message.greatest_graph_hash = encoded.maxima[1];
  message.collectives = encoded.maxima[2];
  message.collectives_before_failure = ~encoded.maxima[3];
  message.fewest_collectives = ~encoded.maxima[4];
  message.ready_at.assign(encoded.maxima.begin() + 5, encoded.maxima.end());

  const size_t width = (parameters + 7) / 8;
  Bytes sets = encoded.bits.bytes();
  sets.resize(std::max(sets.size(), sizeof message.flags + std::size(kSetsOfClose) * width));
  std::memcpy(&message.flags, sets.data(), sizeof message.flags);
  size_t at = sizeof message.flags;
  for (const auto set : kSetsOfClose) {
    message.*set = Bits(std::string_view(sets).substr(at, width));
    at += width;
  }
  message.holders = sets.substr(at);
  return message;
}

}  // namespace flexreduce
