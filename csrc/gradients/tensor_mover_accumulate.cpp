// Gradients that go into their slots as they arrive: those that autograd has yet to cast, and those
// of a backward under `no_sync`.
#include "gradients/tensor_mover.h"
#include "kernels/pack.h"

namespace flexreduce {
namespace {

// A gradient that is a smaller part of a bucket than this saves too little memory to be worth a
// kernel launch of its own.
constexpr int kMostKernelsPerBucket = 1024;

}  // namespace

bool TensorMover::can_add_narrow(Parameter& parameter, const at::Tensor& gradient) {
  const Signature& signature = parameter.signature;
  const c10::ScalarType from = gradient.scalar_type(), to = signature.dtype;
  const bool widens =
      (to == at::kFloat || to == at::kDouble) &&
      (from == at::kBFloat16 || from == at::kHalf || (from == at::kFloat && to != from));
  return widens && parameter.is_agreed && can_add(parameter, gradient) &&
         signature.is_plain_but_for_dtype(gradient);
}

void TensorMover::add_to_grad(Parameter& parameter, const at::Tensor& gradient) {
  const at::Tensor& grad = parameter.grad();
  parameter.set_grad(grad.defined() ? grad.add_(gradient)
                                    : parameter.signature.empty().copy_(gradient));
}

bool TensorMover::can_begin_in_slot(Parameter& parameter) const {
  return !parameter.grad().defined() && layout().slotted()[parameter.index] &&
         can_live_in_slot(parameter, {});
}

void TensorMover::add_narrow(Parameter& parameter, const at::Tensor& gradient,
                             std::optional<double> divisor) {
  Entry& entry = entries_[parameter.index];
  if (!divisor || !transport_->abilities().takes_packed_slots || entry.sent.defined() ||
      !can_begin_in_slot(parameter)) {
    return add_to_grad(parameter, gradient);
  }
  BucketStorage& buffer = cast_into_slot(parameter, gradient, 1.0 / *divisor);
  note_sent(buffer, parameter.index);
  entry.packed_in = buffer.shared_from_this();
}

void TensorMover::add_narrow_in_slot(Parameter& parameter, const at::Tensor& gradient) {
  if (!can_begin_in_slot(parameter)) return add_to_grad(parameter, gradient);
  cast_into_slot(parameter, gradient, 1);
}

BucketStorage& TensorMover::cast_into_slot(Parameter& parameter, const at::Tensor& gradient,
                                           double scale) {
  const Slot& slot = layout().slot(parameter.index);
  BucketStorage& buffer =
      prepare(slot.bucket, {{parameter.index, {}, /*needs_packing=*/false}}).buffer;
  const Span span{gradient.const_data_ptr(), buffer.address(slot), slot.count};
  pack(gradient.device(), gradient.scalar_type(), parameter.signature.dtype, scale, span);
  parameter.set_grad(buffer.lease(slot, parameter.signature));
  return buffer;
}

void TensorMover::move_to_slot(Parameter& parameter) {
  const at::Tensor& gradient = parameter.grad();
  if (!layout().slotted()[parameter.index] || !gradient.defined() ||
      BucketStorage::lender_of(gradient))
    return;
  const int64_t capacity = schedule_.policy().sizes.capacities.back();
  if (schedule_.specs()[parameter.index].bytes() < capacity / kMostKernelsPerBucket) return;
  move_to_slots(layout().bucket_of(parameter.index), {parameter.index});
}

}  // namespace flexreduce
