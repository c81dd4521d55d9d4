#include "kernels/aten_pack.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/scalar_tensor.h>

#include <vector>

namespace flexreduce {
namespace {

at::Tensor borrow_elements(const void* data, int64_t count, c10::Device device,
                           c10::ScalarType dtype) {
  // With `target_device`, ATen does not ask the driver where the pointer lives.
  return at::for_blob(const_cast<void*>(data), count)
      .options(c10::TensorOptions(dtype).device(device))
      .target_device(device)
      .make_tensor();
}

// A tensor by which ATen multiplies in the type that the kernels would, and rounds once.
at::Tensor scale_as_tensor(c10::Device device, c10::ScalarType from, c10::ScalarType to,
                           double scale) {
  const c10::ScalarType math = from == at::kDouble || to == at::kDouble ? at::kDouble : at::kFloat;
  if (from == to || from == math) return at::scalar_tensor(scale, math);
  // Only a tensor with a dimension widens the type in which a product is computed.
  return at::full({1}, scale, c10::TensorOptions(math).device(device));
}

}  // namespace

void aten_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans) {
  std::vector<at::Tensor> missing, sources, targets;
  for (const Span& span : spans) {
    if (span.count == 0 || (span.source == span.target && scale == 1)) continue;
    at::Tensor target = borrow_elements(span.target, span.count, device, to);
    if (span.source == nullptr) {
      missing.push_back(std::move(target));
    } else {
      sources.push_back(span.source == span.target
                            ? target
                            : borrow_elements(span.source, span.count, device, from));
      targets.push_back(std::move(target));
    }
  }
  if (!missing.empty()) at::_foreach_zero_(missing);
  if (targets.empty()) return;

  // The kernels round a double to a half type by way of float. From torch 2.16, ATen does not.
  if (from == at::kDouble && c10::elementSize(to) == 2) {
    for (at::Tensor& source : sources) source = source.mul(scale).to(at::kFloat);
    scale = 1;
  }
  if (scale == 1) return at::_foreach_copy_(targets, sources);
  // ATen has no multi-tensor product with a target, so this takes one launch for each span.
  const at::Tensor factor = scale_as_tensor(device, from, to, scale);
  for (size_t i = 0; i < targets.size(); ++i) at::mul_out(targets[i], sources[i], factor);
}

}  // namespace flexreduce
