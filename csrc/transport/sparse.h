#pragma once

#include "host/group.h"
#include "schedule/channel.h"

namespace flexreduce {

// The sum over ranks of `scale` times a sparse gradient, which is undefined on ranks that have
// none. It gathers indices and values, since NCCL has no sparse all-reduce.
at::Tensor sum_sparse(const at::Tensor& mine, double scale, at::IntArrayRef sizes,
                      const at::TensorOptions& options, Channel& channel, Group& group);

}  // namespace flexreduce
