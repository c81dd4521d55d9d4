#include "transport/transport.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <sys/mman.h>

#include "kernels/pack.h"

namespace flexreduce {

void OutgoingBucket::pack(double factor) const {
  flexreduce::pack(flat.device(), gradient_dtype, flat.scalar_type(), factor, spans);
}

// On a CPU a large bucket gets pages of its own, since an old layout's would be holes in the heap.
at::Tensor Transport::allocate(const Bucket& bucket, const c10::TensorOptions& options) {
  constexpr size_t kLargeBytes = 128 << 10;
  const size_t bytes = bucket.count * bucket.element_bytes;
  void* pages = MAP_FAILED;
  if (options.device().is_cpu() && bytes >= kLargeBytes) {
    pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
                 -1, 0);
  }
  if (pages == MAP_FAILED) return at::zeros({bucket.count}, options);
  const auto unmap = [bytes](void* start) { munmap(start, bytes); };
  return at::from_blob(pages, {bucket.count}, unmap, options);
}

}  // namespace flexreduce
