#include "kernels/aten_pack.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/from_blob.h>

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

}  // namespace

void aten_pack(c10::Device device, c10::ScalarType from, c10::ScalarType to, double scale,
               c10::ArrayRef<Span> spans) {
  std::vector<at::Tensor> missing, sources, targets, in_place;
  for (const Span& span : spans) {
    if (span.count == 0) continue;
    at::Tensor target = borrow_elements(span.target, span.count, device, to);
    if (span.source == nullptr) {
      missing.push_back(std::move(target));
    } else if (span.source == span.target) {
      in_place.push_back(std::move(target));
    } else {
      sources.push_back(borrow_elements(span.source, span.count, device, from));
      targets.push_back(std::move(target));
    }
  }
  if (!missing.empty()) at::_foreach_zero_(missing);

  // A cast that loses bits comes after the scaling, as in the kernels, at the cost of temporaries.
  const c10::ScalarType wider = c10::promoteTypes(from, to);
  if (wider == to) {
    in_place.insert(in_place.end(), targets.begin(), targets.end());
  } else if (scale != 1 && !sources.empty()) {
    for (at::Tensor& source : sources) source = source.to(wider);
    sources = at::_foreach_mul(sources, scale);
  }
  // The kernels round a double to a half type by way of float. From torch 2.16, ATen does not.
  if (from == at::kDouble && c10::elementSize(to) == 2) {
    for (at::Tensor& source : sources) source = source.to(at::kFloat);
  }
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
  if (scale != 1 && !in_place.empty()) {
    // On a CPU the in-place form rounds the scale itself to a half type.
    if (device.is_cpu()) return at::_foreach_copy_(in_place, at::_foreach_mul(in_place, scale));
    at::_foreach_mul_(in_place, scale);
  }
}

}  // namespace flexreduce
