#include "schedule/turn.h"

namespace flexreduce {
namespace {

// Word i of a message has one bit for each of these, which says whether i is in that set.
constexpr Bits TurnRequest::* kSets[] = {
    &TurnRequest::copies,    &TurnRequest::buffers,     &TurnRequest::buffers_stay_due,
    &TurnRequest::no_rounds, &TurnRequest::rounds,      &TurnRequest::auxiliary_rounds,
    &TurnRequest::not_ready, &TurnRequest::joined_ranks};
constexpr size_t kWordBits = 16;
// The first word has the flags too.
constexpr size_t kMayOpenMoreRounds = std::size(kSets);
constexpr size_t kMayHaveChangedBuffers = kMayOpenMoreRounds + 1;
static_assert(kMayHaveChangedBuffers < kWordBits);

}  // namespace

Bytes TurnRequest::encode() const {
  Bits message;
  for (size_t set = 0; set < std::size(kSets); ++set) {
    (this->*kSets[set]).for_each([&](int member) { message.set(kWordBits * member + set); });
  }
  if (may_open_more_rounds) message.set(kMayOpenMoreRounds);
  if (may_have_changed_buffers) message.set(kMayHaveChangedBuffers);
  return message.bytes();
}

TurnRequest TurnRequest::decode(const Bytes& message) {
  TurnRequest request;
  const Bits bits(message);
  request.may_open_more_rounds = bits[kMayOpenMoreRounds];
  request.may_have_changed_buffers = bits[kMayHaveChangedBuffers];
  bits.for_each([&](size_t bit) {
    if (bit % kWordBits < std::size(kSets)) (request.*kSets[bit % kWordBits]).set(bit / kWordBits);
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
