#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "gradients/parameter.h"
#include "schedule/layout.h"

namespace flexreduce {

// A bucket's memory. A slot is *leased* as a storage of its own, so the buffer can tell whether any
// tensor, view or numpy array still reads that slot, and lives for as long as one does.
class BucketStorage : public std::enable_shared_from_this<BucketStorage> {
 public:
  BucketStorage(const Bucket& bucket, at::Tensor flat);

  const at::Tensor& flat() const { return flat_; }
  char* address(const Slot& slot) const { return values_ + slot.offset * element_bytes_; }

  bool is_leased(const Slot& slot) const { return leases_[slot.index_in_bucket].is_out; }
  bool holds(const Slot& slot, const at::Tensor& gradient) const;
  // Makes the next leases' small objects now. Made in backward, they would settle between freed
  // gradients, and glibc could then reuse so few of those that the heap grew by half the model.
  void prepare_leases();
  // A new tensor in the slot.
  at::Tensor lease(const Slot& slot, const Signature& signature);
  // Makes a plain gradient read the slot, so that those who hold it see the mean, as under DDP.
  void move_in(const Slot& slot, const at::Tensor& gradient);

  // The buffer that a tensor is a lease of, or null.
  static const BucketStorage* lender_of(const at::Tensor& tensor);

  // The elements of a lease, in a storage that begins where the buffer does. It keeps the lease.
  at::Tensor as_part_of_buffer(const at::Tensor& leased) const;
  // The user has called `record_stream` on a lease: that stream may read it after it is freed.
  static void note_recorded_stream(const at::Tensor& leased, c10::Stream stream);
  // The streams that were recorded for leases that have ended. The next write must follow them.
  std::vector<c10::Stream> take_recorded_streams();

 private:
  struct Lease {
    std::atomic<bool> is_out{false};
    std::shared_ptr<BucketStorage> buffer;
    c10::Storage blank;
    c10::VariableVersion version{c10::VariableVersion::DISABLED};
  };

  c10::Storage blank_storage() const;
  c10::Storage lease_storage(const Slot& slot);
  static void end_lease(void* lease);

  const int element_bytes_;
  const at::Tensor flat_;
  char* const values_;
  std::vector<Lease> leases_;
  std::mutex recorded_mutex_;
  std::vector<std::pair<const Lease*, c10::Stream>> recorded_;
};

}  // namespace flexreduce
