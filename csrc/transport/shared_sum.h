// Sums buckets between CPU ranks of one host, in the memory where the gradients live.
//
// A rank *posts* a bucket once its gradients are in it, with a note of which slots it has. When
// all have posted, each rank sums its own *slice* of the bucket, in rank order, and writes the sum
// into every rank's copy. Missing gradients are never zero-filled or read, so there is no plan.
#pragma once

#include <c10/core/ScalarType.h>

#include <atomic>
#include <deque>
#include <vector>

#include "host/wait.h"
#include "kernels/reduce.h"
#include "kernels/span.h"
#include "transport/arena.h"

namespace flexreduce {

class SharedSum {
 public:
  struct PostedBucket {
    int bucket;
    char* block;  // From `allocate`, or null if the bucket is in private memory.
    char* values;
    c10::ScalarType dtype;
    int64_t count;
    double weight;
    std::vector<Span> slots;  // Where each gradient is, or null, and its slot in `values`.
  };

  // Throws std::system_error if there is no room even for the counters.
  SharedSum(int descriptor, int rank, int world, WaitMonitor& monitor);

  // A block is a header, then the values.
  static int64_t header_bytes(size_t slots);
  std::shared_ptr<char> allocate(int64_t bytes) { return arena_->allocate(bytes); }
  bool is_shared(const char* address) const { return arena_->contains(address); }

  // Never waits for a peer. The sources are not needed after it returns.
  void post(PostedBucket posted);
  // Waits until all that was posted is summed. Returns the buckets that were not, because some rank
  // had no shared memory for them. All ranks get the same ones, with their values in place.
  std::vector<PostedBucket> drain();

 private:
  struct Counter;
  struct Board;

  Board& board(int rank) const;
  bool all_have_posted(uint32_t count, int except = -1) const;
  bool is_shared_by_all(int bucket) const;
  std::pair<char*, char*> slice_of(const PostedBucket& posted) const;
  void copy_in(PostedBucket& posted, bool leave_own_slice) const;
  void sum_posted();
  void sum_slice(const PostedBucket& posted);
  void await(Counter Board::* counter, uint32_t count);

  const int rank_;
  const int world_;
  WaitMonitor& monitor_;
  const std::shared_ptr<Arena> arena_;
  const std::shared_ptr<char> own_board_;
  uint32_t posted_ = 0;
  uint32_t summed_ = 0;
  std::deque<PostedBucket> waiting_;
  std::vector<PostedBucket> declined_;
  std::vector<std::vector<char*>> prefaulted_;  // Every rank's block, by bucket.
};

}  // namespace flexreduce
