#include "schedule/turn.h"

namespace flexreduce {
namespace {

// Byte i of a message has one bit for each of these, which says whether i is in that set.
constexpr Bits TurnRequest::* kSets[] = {&TurnRequest::copies,    &TurnRequest::buffers,
                                         &TurnRequest::no_rounds, &TurnRequest::rounds,
                                         &TurnRequest::not_ready, &TurnRequest::joined_ranks};
constexpr int kMayOpenMoreRounds = std::size(kSets);

}  // namespace

Bytes TurnRequest::encode() const {
  Bits message;
  for (size_t set = 0; set < std::size(kSets); ++set) {
    (this->*kSets[set]).for_each([&](int member) { message.set(8 * member + set); });
  }
  if (may_open_more_rounds) message.set(kMayOpenMoreRounds);
  return message.bytes();
}

TurnRequest TurnRequest::decode(const Bytes& message) {
  TurnRequest request;
  Bits(message).for_each([&](int bit) {
    if (bit == kMayOpenMoreRounds) {
      request.may_open_more_rounds = true;
    } else {
      (request.*kSets[bit % 8]).set(bit / 8);
    }
  });
  return request;
}

// Any rank can serve the first three steps at any time. A round needs every rank's gradients.
TurnDecision decide(const TurnRequest& merged) {
  if (merged.copies.any()) return {TurnDecision::kConnectCopy, merged.copies.first()};
  if (merged.buffers.any()) return {TurnDecision::kBroadcastBuffers, merged.buffers.first()};
  if (merged.no_rounds.any()) return {TurnDecision::kNoRound, merged.no_rounds.first()};
  const Bits ready = merged.rounds - merged.not_ready;
  if (ready.any()) return {TurnDecision::kRound, ready.first()};
  if (merged.may_open_more_rounds) return {TurnDecision::kAskAgain};
  if (merged.rounds.any()) return {TurnDecision::kConflict, merged.rounds.first()};
  return {TurnDecision::kAllJoined};
}

}  // namespace flexreduce
