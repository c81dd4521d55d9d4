#pragma once

#include <ATen/core/Tensor.h>

namespace flexreduce {

// Locking one gives an undefined tensor if nothing else has kept the tensor alive.
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

}  // namespace flexreduce
