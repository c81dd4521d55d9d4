#include "gradients/parameter.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include <map>
#include <mutex>

#include "weak_tensor.h"

namespace flexreduce {
namespace {

c10::ScalarType gradient_dtype(const at::Tensor& parameter) {
  return parameter.grad_dtype().value_or(parameter.scalar_type());
}

// The stride of a dimension of size one is arbitrary.
bool has_strides(const at::Tensor& tensor, const Signature& signature) {
  if (tensor.sizes() != at::IntArrayRef(signature.sizes)) return false;
  const at::IntArrayRef strides = tensor.strides();
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (signature.sizes[dim] > 1 && strides[dim] != signature.strides[dim]) return false;
  }
  return true;
}

bool dictates_strides(const at::Tensor& parameter) {
  return parameter.is_non_overlapping_and_dense() && !parameter.is_contiguous();
}

}  // namespace

Signature::Signature(const at::Tensor& parameter)
    : device(parameter.device()), dtype(gradient_dtype(parameter)) {
  const at::Tensor& shard = local_shard(parameter);
  real_count = shard.numel();
  real_sizes = shard.sizes().vec();
  sizes = decltype(sizes)(shard.sizes());
  strides = decltype(strides)(
      dictates_strides(shard) ? shard.strides() : at::IntArrayRef(c10::contiguous_strides(sizes)));
  if (c10::isComplexType(dtype)) {
    real_sizes.push_back(2);
    real_count *= 2;
  }
}

bool Signature::describes(const at::Tensor& parameter) const {
  if (parameter.device() != device || gradient_dtype(parameter) != dtype) return false;
  const at::Tensor& shard = local_shard(parameter);
  return has_strides(shard, *this) ||
         (shard.sizes() == at::IntArrayRef(sizes) && Signature(parameter).strides == strides);
}

bool Signature::is_plain(const at::Tensor& gradient) const {
  return gradient.scalar_type() == dtype && is_plain_but_for_dtype(gradient);
}

bool Signature::is_plain_but_for_dtype(const at::Tensor& gradient) const {
  return gradient.layout() == at::kStrided && gradient.device() == device && !gradient.is_conj() &&
         !gradient.is_neg() && !gradient._is_zerotensor() && !is_subclass(gradient) &&
         has_strides(gradient, *this);
}

at::Tensor Signature::plain(const at::Tensor& gradient) const {
  if (is_plain(gradient)) return gradient;
  return empty().copy_(gradient.layout() == at::kStrided ? gradient : gradient.to_dense());
}

at::Tensor Signature::empty() const {
  return at::empty_strided(sizes, strides, c10::TensorOptions(dtype).device(device));
}

std::shared_ptr<Division> Division::of(const at::Tensor& parameter) {
  // These are never destroyed, since autograd's threads may outlive the statics.
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::map<WeakTensor, std::weak_ptr<Division>>;
  const std::lock_guard lock(mutex);
  const WeakTensor key(parameter.getIntrusivePtr());
  std::shared_ptr<Division> division = known[key].lock();
  if (division) return division;
  division.reset(new Division, [key](Division* ended) {
    delete ended;
    const std::lock_guard lock(mutex);
    if (known[key].expired()) known.erase(key);
  });
  known[key] = division;
  return division;
}

void Parameter::note_if_gradient_is_unshared() {
  if (grad().defined() && has_own_memory(grad()) && grad().storage().use_count() == 1) {
    is_fresh = false;
  }
}

void Parameter::free_unless_used() {
  const WeakTensor weak(tensor.getIntrusivePtr());
  tensor.reset();
  tensor = at::Tensor(weak.lock());
  if (tensor.defined()) return;
  const std::vector<int64_t> no_strides(signature.sizes.size());
  tensor = at::empty_strided(signature.sizes, no_strides,
                             c10::TensorOptions(signature.dtype).device(signature.device));
  presence = kFreed;
}

}  // namespace flexreduce
