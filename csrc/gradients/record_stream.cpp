// Makes `grad.record_stream(stream)` work for a gradient that lives in a bucket. It is the reducer,
// not the allocator, that reuses a slot. For memory that it did not hand out, torch's caching
// allocator ignores the call, and its cudaMallocAsync allocator fails.
#include <ATen/ops/record_stream_ops.h>
#include <torch/library.h>

#include "gradients/bucket_storage.h"

namespace flexreduce {
namespace {

void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const BucketStorage* const lender = BucketStorage::lender_of(tensor);
  if (lender) BucketStorage::note_recorded_stream(tensor, stream);
  // The whole bucket may be freed before it is reused, and it is what the allocator handed out.
  at::Tensor allocated = lender ? lender->flat() : tensor;
  at::_ops::record_stream::redispatch(keys & below, allocated, stream);
}

// Every call passes through BackendSelect, and torch registers nothing there for this operator.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("record_stream", TORCH_FN(record_stream));
}

}  // namespace
}  // namespace flexreduce
