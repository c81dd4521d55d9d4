#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace flexreduce {

// The form of a parameter's gradient, on which the ranks must agree.
struct Signature {
  explicit Signature(const at::Tensor& parameter);

  bool describes(const at::Tensor& parameter) const;
  // Whether a gradient's memory is laid out as its slot is, so that a kernel can read it.
  bool is_plain(const at::Tensor& gradient) const;
  // The gradient itself if it is plain, or else a plain copy.
  at::Tensor plain(const at::Tensor& gradient) const;
  at::Tensor empty() const;

  // A complex number counts as two real elements.
  c10::ScalarType real_dtype() const { return c10::toRealValueType(dtype); }

  c10::Device device;
  c10::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  std::vector<int64_t> real_sizes;
  int64_t real_count;
};

struct Parameter {
  Parameter(std::string name, const at::Tensor& tensor)
      : name(std::move(name)), tensor(tensor), signature(tensor) {}

  at::Tensor& grad() { return tensor.mutable_grad(); }

  std::string name;
  at::Tensor tensor;
  Signature signature;
  int index = -1;           // Its number on every rank, once they have agreed on one.
  bool is_agreed = false;   // It has an index, and `signature` still describes it.
  bool is_fresh = false;    // Autograd made `.grad`, and may share its memory with other tensors.
  bool is_hoarded = false;  // The user keeps old gradients of it, which must not pin buckets.
};

}  // namespace flexreduce
