// A DTensor parameter is averaged as its local shard. These functions treat any other tensor as its
// own shard. For a tensor subclass they call Python, through python/dtensor.cpp.
#pragma once

#include <ATen/core/Tensor.h>

namespace flexreduce {

inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// The reference lasts for as long as the tensor has this shard.
const at::Tensor& local_shard(const at::Tensor& tensor);
// The same for the parameter's `.grad`, which is first given the parameter's placements.
const at::Tensor& local_gradient(const at::Tensor& parameter);
// A `.grad` for the parameter, with this shard.
at::Tensor gradient_with_shard(const at::Tensor& parameter, const at::Tensor& shard);
// It may be a collective, as for a `Partial` gradient of a replicated parameter.
at::Tensor placed_like(const at::Tensor& parameter, const at::Tensor& gradient);
// Says which shard this rank has. It is empty for a tensor that is whole.
std::string describe_shard(const at::Tensor& tensor);

}  // namespace flexreduce
