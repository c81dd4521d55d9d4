// Tensors on the host that share their bytes with an operator's tensors on the device.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <vector>

#include "device/addresses.h"

namespace emulator {

// An alias does not keep the device's memory allocated, as a kernel's pointer does not.
class Aliases {
 public:
  // `type` is CPU, or Meta where only shapes are wanted.
  explicit Aliases(at::DeviceType type) : type_(type) {}

  // What the operator touches on the device, so far.
  const std::vector<Access>& accesses() const { return accesses_; }

  at::Tensor of(const at::Tensor& original, bool writes) {
    const at::Tensor made =
        original.is_sparse() ? sparse_alias(original, writes) : dense_alias(original, writes);
    // A tensor that is passed twice keeps one alias, because kernels compare their arguments.
    const auto [entry, is_new] = by_original_.emplace(original.unsafeGetTensorImpl(), made);
    if (is_new) pairs_.push_back({original, made});
    return entry->second;
  }

  // The tensor that `alias` was made of, or an undefined one.
  at::Tensor original_of(const at::Tensor& alias) const {
    for (const Pair& pair : pairs_) {
      if (pair.alias.is_same(alias)) return pair.original;
    }
    return {};
  }

  // A new tensor on the device, for one that the kernel allocated on the host.
  at::Tensor copy_to(at::Device device, const at::Tensor& result) {
    if (result.is_sparse()) {
      return at::_sparse_coo_tensor_unsafe(copy_to(device, result._indices().contiguous()),
                                           copy_to(device, result._values().contiguous()),
                                           result.sizes(), result.options().device(device),
                                           result.is_coalesced());
    }
    const at::Tensor fresh =
        at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
    fill(fresh, result);
    return fresh;
  }

  // An argument that the kernel resized, or gave new sparse entries, has left the device's memory.
  void bring_back_what_moved() {
    for (const auto& [original, alias] : pairs_) {
      if (original.is_sparse()) {
        bring_back_entries(original, alias);
      } else if (alias.sizes() != original.sizes()) {
        original.resize_(alias.sizes());
        fill(original, alias.clone(at::MemoryFormat::Contiguous));
      }
    }
  }

 private:
  struct Pair {
    at::Tensor original, alias;
  };

  static Access access_of(const at::Tensor& tensor, bool writes) {
    if (tensor.numel() == 0) return {};
    size_t elements = 1;
    for (int64_t d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
    return {tensor.const_data_ptr(), elements * tensor.itemsize(), writes};
  }

  at::Tensor dense_alias(const at::Tensor& tensor, bool writes) {
    TORCH_CHECK(tensor.numel() == 0 || tensor.storage().nbytes() > 0,
                "a kernel was given a tensor whose storage was freed");
    accesses_.push_back(access_of(tensor, writes));
    at::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = at::Storage({}, tensor.storage().nbytes(),
                            at::DataPtr(readable(tensor.storage().data()), type_),
                            c10::GetAllocator(type_), /*resizable=*/true);
    }
    const c10::DispatchKeySet keys(c10::computeDispatchKey({}, at::kStrided, type_));
    at::Tensor alias =
        at::detail::make_tensor<c10::TensorImpl>(at::Storage(storage), keys, tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
  }

  at::Tensor sparse_alias(const at::Tensor& tensor, bool writes) {
    TORCH_CHECK(type_ == at::kCPU, "not emulated: sparse tensors in a capture");
    return at::_sparse_coo_tensor_unsafe(dense_alias(tensor._indices(), false),
                                         dense_alias(tensor._values(), writes), tensor.sizes(),
                                         tensor.options().device(type_), tensor.is_coalesced());
  }

  void bring_back_entries(const at::Tensor& original, const at::Tensor& alias) {
    auto& inside = static_cast<at::SparseTensorImpl&>(*original.unsafeGetTensorImpl());
    const at::Tensor values = alias._values();
    if (values.const_data_ptr() != readable(original._values().const_data_ptr()) ||
        alias.sizes() != original.sizes() || values.sizes() != original._values().sizes()) {
      const at::Tensor moved = copy_to(original.device(), alias);
      inside.raw_resize_(alias.sparse_dim(), alias.dense_dim(), alias.sizes());
      inside.set_indices_and_values_unsafe(moved._indices(), moved._values());
    }
    inside.set_coalesced(alias.is_coalesced());
  }

  // Both have the same strides.
  void fill(const at::Tensor& target, const at::Tensor& source) {
    const Access access = access_of(target, true);
    if (access.bytes > 0 && type_ == at::kCPU)
      std::memcpy(readable(access.begin), source.const_data_ptr(), access.bytes);
    accesses_.push_back(access);
  }

  const at::DeviceType type_;
  std::map<void*, at::Storage> storages_;
  std::map<void*, at::Tensor> by_original_;
  std::vector<Pair> pairs_;
  std::vector<Access> accesses_;
};

}  // namespace emulator
