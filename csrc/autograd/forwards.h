// Remembers which nodes each forward through the wrapper made. A thread numbers its nodes in
// sequence, so a forward is a range of numbers, and a node's number tells which forward made it.
//
// Nothing shows when the last of a forward's nodes is freed, and a backward may start from any of
// them. So the range is kept for as long as the wrapper, which costs 16 bytes for each forward.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <deque>
#include <unordered_map>

#include "autograd/engine.h"

namespace flexreduce {

using IdsByTensor = ska::flat_hash_map<const c10::TensorImpl*, int>;

enum class ForwardKind {
  kSynchronising,
  kNoSync,
  kTrainsNothing,  // Grad mode was off, no parameter was trainable, or the forward raised.
};

struct Forward {
  // Ordered so that the greatest decides what a backward through several forwards is.
  enum Sync : uint8_t {
    kUnknown,  // Stands for a graph that no training forward through the wrapper made.
    kNoSync,   // It ran under `no_sync`, or has not finished.
    kDone,     // A round has run for it.
    kPending,  // It is waiting for its round.
  };

  bool covers(uint64_t sequence_number) const {
    return first <= sequence_number && sequence_number - first < count;
  }

  uint64_t first;
  uint32_t count = UINT32_MAX;
  Sync sync = kNoSync;
};

// The parameters that a forward read with grad off, as a reentrant checkpoint does.
struct HiddenUses {
  struct Use {
    uint64_t newest_node;  // Its sequence number, at the time of the use.
    int id;
  };

  const Forward* forward;
  uint64_t thread;
  std::vector<Use> uses;
};

class Forwards {
 public:
  // Forwards may nest. With `recorded`, uses of those tensors with grad off are noted.
  void begin(std::shared_ptr<const IdsByTensor> recorded);
  // Returns the forward if it is synchronising, and otherwise null.
  Forward* end(ForwardKind kind);

  Forward* maker_of(const Node& node);
  // Only for recent forwards, since these serve predictions alone.
  const std::deque<HiddenUses>& hidden_uses() const { return hidden_uses_; }

 private:
  std::unordered_map<uint64_t, std::deque<Forward>> by_thread_;  // Each in order of `first`.
  std::deque<HiddenUses> hidden_uses_;
  std::pair<uint64_t, Forward*> last_found_{0, nullptr};  // With its thread.
};

}  // namespace flexreduce
