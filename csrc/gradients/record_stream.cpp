// Makes `grad.record_stream(stream)` work for a gradient that lives in a bucket. The caching
// allocator ignores that call for memory that it did not hand out, and it is the reducer, not the
// allocator, that reuses a slot.
#include <ATen/ops/record_stream_ops.h>
#include <torch/library.h>

#include "gradients/bucket_storage.h"

namespace flexreduce {
namespace {

void record_stream(c10::DispatchKeySet keys, at::Tensor& tensor, c10::Stream stream) {
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  at::_ops::record_stream::redispatch(keys & below, tensor, stream);
  if (const BucketStorage* lender = BucketStorage::lender_of(tensor)) {
    BucketStorage::note_recorded_stream(tensor, stream);
    lender->flat().record_stream(stream);  // The whole bucket may be freed before it is reused.
  }
}

// Every call passes through BackendSelect, and torch registers nothing there for this operator.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("record_stream", TORCH_FN(record_stream));
}

}  // namespace
}  // namespace flexreduce
