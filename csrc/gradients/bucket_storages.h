#pragma once

#include "gradients/bucket_storage.h"
#include "gradients/registry.h"
#include "schedule/schedule.h"
#include "transport/transport.h"

namespace flexreduce {

// A slot that is about to be overwritten, and the gradient that goes there, if there is one.
struct Write {
  int index;
  at::Tensor gradient;
  bool needs_packing = true;  // Not if that is done, or if a broadcast is to fill the slot.
};

// The buffer of each bucket in the schedule's current layout.
class BucketStorages {
 public:
  BucketStorages(Registry& registry, const Schedule& schedule)
      : registry_(registry), schedule_(schedule) {}

  // A buffer in which these writes change no tensor but the gradients that they carry. If the user
  // still holds an old gradient in one of the slots, it is not the same buffer as last time.
  BucketStorage& writable(int bucket, const std::vector<Write>& writes, Transport& transport);
  BucketStorage& operator[](int bucket) { return *pairs_[bucket].current; }

  // Lets go of an outdated layout's buffers. They live on for as long as gradients are in them.
  void follow_layout();
  // Allocates before the activations do, so that running out of memory is recoverable.
  void reserve(Transport& transport);
  // Keeps today's buffers for good: a captured CUDA graph writes to them on every replay.
  void pin();
  // Each buffer now lives only for as long as a gradient is in it, and is used again if it does.
  void release();
  void forget_recorded_streams();

 private:
  struct Pair {
    std::shared_ptr<BucketStorage> current;
    std::shared_ptr<BucketStorage> spare;
    std::weak_ptr<BucketStorage> released_current;
    std::weak_ptr<BucketStorage> released_spare;
  };

  void allocate_missing(Transport& transport);
  std::shared_ptr<BucketStorage> allocate(int bucket, Transport& transport);
  std::vector<int> held_in(const BucketStorage& buffer, const std::vector<Write>& writes) const;

  Registry& registry_;
  const Schedule& schedule_;
  int64_t layout_version_ = -1;
  std::vector<Pair> pairs_;
  std::vector<Pair> pinned_;
};

}  // namespace flexreduce
