#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "gradients/dtensor.h"
#include "weak_tensor.h"

namespace flexreduce {

// The form of a parameter's gradient, on which the ranks must agree. For a DTensor it is the
// form of the local shard.
struct Signature {
  explicit Signature(const at::Tensor& parameter);

  bool describes(const at::Tensor& parameter) const;
  // Whether a gradient's memory is laid out as its slot is, so that a kernel can read it.
  bool is_plain(const at::Tensor& gradient) const;
  bool is_plain_but_for_dtype(const at::Tensor& gradient) const;
  // The gradient itself if it is plain, or else a plain copy.
  at::Tensor plain(const at::Tensor& gradient) const;
  at::Tensor empty() const;

  // A complex number counts as two real elements.
  c10::ScalarType real_dtype() const { return c10::toRealValueType(dtype); }

  c10::Device device;
  c10::ScalarType dtype;
  int64_t real_count;
  c10::SmallVector<int64_t, 2> sizes;
  c10::SmallVector<int64_t, 2> strides;
  std::vector<int64_t> real_sizes;
};

// A `__torch_dispatch__` subclass has no memory that can be read or replaced.
inline bool has_own_memory(const at::Tensor& tensor) {
  return tensor.has_storage() && !is_subclass(tensor);
}

// What `ScaledMeans` knows of a parameter's `.grad`. All wrappers that have the parameter share it.
struct Division {
  static std::shared_ptr<Division> of(const at::Tensor& parameter);

  std::optional<WeakTensor> divided_grad;  // As a round left it.
  bool is_in_weighted_step = false;
};

struct Parameter {
  enum Presence {
    kInModule,
    kRemoved,  // It has left the module, but a graph or the user may still have it.
    kFreed,    // Nobody had it any longer, and `tensor` is a placeholder with its shape.
  };

  Parameter(std::string name, const at::Tensor& tensor)
      : tensor(tensor), signature(tensor), name(std::move(name)) {}

  // For a DTensor, these two see the local shard of `.grad`.
  const at::Tensor& grad() const { return local_gradient(tensor); }
  void set_grad(const at::Tensor& shard) {
    if (!shard.is_same(grad())) whole_grad() = gradient_with_shard(tensor, shard);
  }
  // `.grad` itself. A change to a DTensor shows in its own version, and not in that of its shard.
  at::Tensor& whole_grad() { return tensor.mutable_grad(); }
  void note_grad_is_mean() { version_as_mean = whole_grad()._version(); }
  // Whether nothing has changed `.grad` since a round gave it its value.
  bool is_grad_a_mean() {
    return whole_grad().defined() && version_as_mean == whole_grad()._version();
  }
  bool has_changed() const { return presence != kFreed && !signature.describes(tensor); }
  // After a backward with no round. From here on, any tensor that shares `.grad`'s memory is the
  // user's own alias of it.
  void note_if_gradient_is_unshared();
  // Lets go of the tensor, and takes it back if something else has kept it alive.
  void free_unless_used();

  at::Tensor tensor;
  Presence presence = kInModule;
  int index = -1;          // Its number on every rank, once they have agreed on one.
  bool is_agreed = false;  // It has an index, and `signature` still describes it.
  bool is_fresh = false;   // Autograd made `.grad`, and may share its memory with other tensors.
  bool is_kept_by_user = false;  // The user keeps old gradients of it, which must not pin buckets.
  std::optional<int64_t> version_as_mean;  // Of `.grad`, as the last round left it.
  std::shared_ptr<Division> division;      // Null unless it is an expert, or is in a weighted step.
  int64_t accumulations_under_hook = 0;
  Signature signature;
  std::string name;
};

// For a loop over parameters, whose time goes in cache misses: starts loading those to come.
inline void prefetch_ahead(const std::vector<Parameter*>& parameters, size_t at) {
  constexpr size_t kStage = 4;
  if (at + 3 * kStage >= parameters.size()) return;
  __builtin_prefetch(parameters[at + 3 * kStage]);
  const auto* far =
      reinterpret_cast<const char*>(parameters[at + 2 * kStage]->tensor.unsafeGetTensorImpl());
  for (size_t offset = 0; offset < sizeof(c10::TensorImpl); offset += 64)
    __builtin_prefetch(far + offset);
  const auto* near = reinterpret_cast<const char*>(
      parameters[at + kStage]->tensor.unsafeGetTensorImpl()->autograd_meta());
  for (size_t offset = 0; offset < 256; offset += 64) __builtin_prefetch(near + offset);
}

}  // namespace flexreduce
