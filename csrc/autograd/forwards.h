// Remembers which nodes each forward through the wrapper made. A thread numbers its nodes in
// sequence, so a forward is a range of numbers, and knows its nodes without any search.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>

#include <map>

#include "autograd/engine.h"

namespace flexreduce {

using IdsByTensor = ska::flat_hash_map<const c10::TensorImpl*, int>;

struct Forward {
  // Ordered so that the greatest decides what a backward through several forwards is.
  enum Standing { kUnknown, kQuiet, kSpent, kUnspent };

  // A parameter was read with grad off, when this was the newest node.
  struct Use {
    uint64_t node;
    int id;
  };

  bool made(const Node& node) const {
    return node.thread_id() == thread && first <= node.sequence_nr() && node.sequence_nr() < end;
  }

  uint64_t thread = 0;
  uint64_t first = 0;
  uint64_t end = std::numeric_limits<uint64_t>::max();
  int64_t serial = 0;
  int enclosing_task = kNoTask;
  Standing standing = kQuiet;
  std::vector<Use> hidden_uses;
  std::vector<std::unique_ptr<HookedNode>> leaf_outputs;
};

class Forwards {
 public:
  Forwards() = default;
  Forwards(const Forwards&) = delete;
  ~Forwards();

  // Forwards may nest. With `recorded`, uses of those tensors with grad off are noted.
  void begin(const IdsByTensor* recorded);
  std::shared_ptr<Forward> end();

  Forward* maker_of(const Node& node);
  // The forwards that made the current task's nodes.
  std::vector<Forward*> in_current_task();
  void unhook_spent_leaves();

 private:
  void prune();

  std::map<std::pair<uint64_t, uint64_t>, std::shared_ptr<Forward>> by_start_;
  Forward* last_found_ = nullptr;
  int64_t next_serial_ = 0;
  size_t prune_at_ = 0;
};

}  // namespace flexreduce
