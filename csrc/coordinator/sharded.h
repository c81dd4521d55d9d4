// What the coordinator needs of the sharded models, which src/flexreduce/sharded/ implements. Every
// method is called without the GIL.
//
// [Note: Sharded models go first]
// A rank that holds shards must hand them out whenever a peer asks, so it may not block on a peer
// in any other way. Therefore a backward ends its sharded pass before it closes any round, wrappers
// launch buckets during backward only if no rank has such a pass, and a wrapper that is about to
// wait for its peers first serves them until all have come.
#pragma once

#include <functional>
#include <memory>

#include "host/group.h"

namespace flexreduce {

// The part that all sharded models together have in one backward.
class ShardedBackward {
 public:
  virtual ~ShardedBackward() = default;

  // An exchange. Returns whether all ranks are beginning a backward that has no sharded pass.
  virtual bool agree_to_overlap(const GroupPtr& group) = 0;
  virtual void close(bool has_failed) = 0;
  // After the close: whether it has made every rank of this group raise, so that none closes a
  // round.
  virtual bool has_raised_on_all_of(const GroupPtr& group) = 0;
};

class ShardedModels {
 public:
  using Waiter = std::function<void(c10d::Work&)>;

  // Null until the process has sharded a module. It is never destroyed.
  static inline std::atomic<ShardedModels*> instance = nullptr;
  // Whether this thread has run a sharded module.
  static inline thread_local bool run_on_this_thread = false;

  // Comes before each c10d operator in a backward, or on a thread that has run a sharded module. If
  // it is a sharded model's own, returns the function that is to block until it has completed.
  virtual Waiter before_collective(const GroupPtr& group, const std::string& name) = 0;
  virtual void before_wrapper_waits(const GroupPtr& group) = 0;

 protected:
  ~ShardedModels() = default;
};

}  // namespace flexreduce
