#include "schedule/summary.h"

#include "schedule/channel.h"

namespace flexreduce {
namespace {

constexpr Bits Summary::* kSummarySets[] = {&Summary::sent,      &Summary::accumulated,
                                            &Summary::leftover,  &Summary::sparse,
                                            &Summary::looked_up, &Summary::only_rows};

}  // namespace

// The least of some numbers is the complement of the greatest of their complements.
Bytes Summary::encode(size_t parameters) const {
  MaximaAndBits message;
  message.maxima = {~least_graph_hash, greatest_graph_hash, collectives,
                    ~collectives_before_failure, ~fewest_collectives};
  message.maxima.insert(message.maxima.end(), ready_at.begin(), ready_at.end());
  Bytes sets = to_bytes(std::vector{flags});
  for (const auto set : kSummarySets) sets += (this->*set).padded(parameters);
  message.bits = Bits(sets + holders);  // This drops trailing zeros, which most sets usually are.
  return message.encode();
}

Summary Summary::decode(const Bytes& bytes, size_t parameters) {
  const MaximaAndBits message = MaximaAndBits::decode(bytes);
  Summary summary;
  summary.least_graph_hash = ~message.maxima[0];
  summary.greatest_graph_hash = message.maxima[1];
  summary.collectives = message.maxima[2];
  summary.collectives_before_failure = ~message.maxima[3];
  summary.fewest_collectives = ~message.maxima[4];
  summary.ready_at.assign(message.maxima.begin() + 5, message.maxima.end());

  const size_t width = (parameters + 7) / 8;
  Bytes sets = message.bits.bytes();
  sets.resize(std::max(sets.size(), sizeof summary.flags + std::size(kSummarySets) * width));
  std::memcpy(&summary.flags, sets.data(), sizeof summary.flags);
  size_t at = sizeof summary.flags;
  for (const auto set : kSummarySets) {
    summary.*set = Bits(std::string_view(sets).substr(at, width));
    at += width;
  }
  summary.holders = sets.substr(at);
  return summary;
}

}  // namespace flexreduce
