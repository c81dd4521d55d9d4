// The launch of a bucket: gradients go from `.grad` into their slots, and on to the transport.
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include "gradients/tensor_mover.h"
#include "kernels/pack.h"

namespace flexreduce {
namespace {

// Whether the user may read this gradient's memory through something other than `.grad`: a flat
// buffer, a view, `detach()` or a numpy array. The mean then has to arrive in that memory.
bool is_aliased_by_user(const Parameter& parameter, const at::Tensor& gradient) {
  if (gradient.is_view()) return true;
  if (parameter.is_fresh) return false;
  const c10::Storage& storage = gradient.storage();
  return storage.use_count() > 1 || (!storage.resizable() && !BucketStorage::lender_of(gradient));
}

bool is_part_of_flat_buffer(const Parameter& parameter, const at::Tensor& gradient) {
  return has_own_memory(gradient) && gradient.storage().nbytes() > gradient.nbytes() &&
         is_aliased_by_user(parameter, gradient);
}

}  // namespace

TensorMover::TensorMover(Context context, RoundKind kind, std::vector<c10::Stream> caller_streams)
    : registry_(context.registry),
      schedule_(context.schedule),
      buckets_(context.buckets),
      scaled_means_(context.scaled_means),
      transport_(context.transport),
      group_(context.group),
      connection_(context.connection),
      keeps_gradients_apart_(context.keeps_gradients_apart),
      has_joined_(kind == RoundKind::kJoined),
      streams_(std::move(caller_streams)),
      entries_(registry_.size()) {
  registry_.check_signatures();
}

void TensorMover::undo_earlier_division() {
  for (int index = 0; scaled_means_.is_needed() && index < registry_.size(); ++index) {
    Parameter& parameter = registry_[index];
    if (!ScaledMeans::holds_divided_grad(parameter)) continue;
    // That stream has the user's own edits, and whatever touches the gradient next follows it.
    const c10::OptionalStreamGuard on_callers(streams_.callers_on(parameter.signature.device));
    scaled_means_.undo_division(parameter);
    has_written_gradients_ = true;
  }
}

void TensorMover::leave_out_means() {
  for (int index = 0; index < registry_.size(); ++index) {
    Parameter& parameter = registry_[index];
    // A tensor that the user has assigned since may have the same version, but is in no bucket.
    if (parameter.is_grad_a_mean() && BucketStorage::lender_of(parameter.grad())) {
      left_out_means_.set(index);
    }
  }
}

void TensorMover::before_accumulating(Parameter& parameter, bool has_user_hook) {
  Entry& entry = entries_[parameter.index];
  entry.is_accumulating = true;
  entry.update_watch.before_accumulating(parameter);
  // This part of a table's gradient may have any rows.
  if (const auto table = lookups_.find(parameter.index); table != lookups_.end()) {
    table->second.forget_sum();
  }
  prepare_grad_for_addition(parameter);
  if (has_user_hook) entry.update_watch.before_user_hook(parameter);
}

void TensorMover::prepare_grad_for_addition(Parameter& parameter) {
  Entry& entry = entries_[parameter.index];
  if (entry.sent.defined() && !entry.is_aside && parameter.grad().is_same(entry.sent)) {
    parameter.whole_grad().reset();
    entry.is_aside = true;
  } else if (has_written_gradients_ && parameter.grad().defined()) {
    // Autograd is about to add to a slot that another stream may still be filling.
    streams_.join(parameter.signature.device);
  }
}

void TensorMover::after_accumulating(Parameter& parameter) {
  if (parameter.index >= 0) {
    entries_[parameter.index].is_accumulating = false;
    entries_[parameter.index].update_watch.after_accumulating(parameter);
  }
  streams_.note(parameter.tensor.device());
}

at::Tensor TensorMover::sendable(Parameter& parameter) const {
  // A collective in a hook, or on another device's thread, can force a launch in mid-accumulation.
  if (has_joined_ || entries_[parameter.index].is_accumulating) return {};
  const at::Tensor& gradient = parameter.grad();
  const bool is_dense = gradient.defined() && gradient.layout() == at::kStrided;
  return is_dense && parameter.is_agreed && !has_only_rows(parameter) ? gradient : at::Tensor();
}

bool TensorMover::can_live_in_slot(const Parameter& parameter, const at::Tensor& gradient) const {
  const Signature& signature = parameter.signature;
  if (keeps_gradients_apart_ || parameter.is_kept_by_user || signature.real_count == 0 ||
      registry_.wire_dtype(signature) != signature.real_dtype()) {
    return false;
  }
  if (gradient.defined() && gradient.grad_fn())
    return false;  // Its graph has to outlast the round.
  if (!gradient.defined() || gradient.requires_grad() || !gradient.has_storage()) return true;
  if (!has_own_memory(gradient) || is_aliased_by_user(parameter, gradient)) return false;
  // One with other strides would be replaced by a new tensor, and the user may hold the old one.
  return parameter.is_fresh || signature.is_plain(gradient);
}

Bits TensorMover::with_gradient() {
  Bits held;
  for (int index = 0; index < registry_.size(); ++index) {
    if (!left_out_means_[index] && sendable(registry_[index]).defined()) held.set(index);
  }
  return held;
}

Bits TensorMover::removed() {
  Bits indices;
  for (int id : registry_.removed_ids()) {
    Parameter& parameter = registry_.all()[id];
    if (parameter.index >= 0 && !parameter.grad().defined()) indices.set(parameter.index);
  }
  return indices;
}

TensorMover::Packing TensorMover::prepare(int bucket, const std::vector<Write>& writes) {
  // The pack follows the gradients' producers, and the optimizer's last read of the bucket.
  streams_.join(registry_[writes.front().index].signature.device);
  return prepare_on_current_stream(bucket, writes);
}

TensorMover::Packing TensorMover::prepare_on_current_stream(int bucket,
                                                            const std::vector<Write>& writes) {
  const Signature& first = registry_[writes.front().index].signature;
  Packing packing{buckets_.writable(bucket, writes, *transport_), first.real_dtype(), {}, {}};
  if (!first.device.is_cpu()) {
    Streams::follow_recorded(packing.buffer);
    written_.push_back(packing.buffer.flat());
  }
  packing.spans.reserve(writes.size());
  for (const Write& write : writes) {
    if (!write.needs_packing) continue;
    const Slot& slot = layout().slot(write.index);
    const Signature& signature = registry_[write.index].signature;
    const void* source = nullptr;
    if (write.gradient.defined()) {
      Streams::protect(write.gradient);  // It is freed as soon as the pack is enqueued.
      source = signature.is_plain(write.gradient)
                   ? write.gradient.const_data_ptr()
                   : packing.copies.emplace_back(signature.plain(write.gradient)).const_data_ptr();
    }
    packing.spans.push_back({source, packing.buffer.address(slot), slot.count});
  }
  return packing;
}

void TensorMover::move_into_slot(BucketStorage& buffer, const Write& write) {
  Parameter& parameter = registry_[write.index];
  const Slot& slot = layout().slot(write.index);
  const at::Tensor& gradient = write.gradient;
  if (parameter.is_fresh && has_own_memory(gradient) &&
      !gradient.unsafeGetTensorImpl()->version_counter().unique() && !gradient.requires_grad() &&
      !gradient.is_view()) {
    // It may share a counter with other gradients, whose changes would then look like its own.
    gradient.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
  }
  if (buffer.holds(slot, gradient) || !can_live_in_slot(parameter, gradient)) return;
  if (!gradient.requires_grad() && parameter.signature.is_plain(gradient)) {
    buffer.move_in(slot, gradient);
  } else {
    parameter.set_grad(buffer.lease(slot, parameter.signature));
  }
}

void TensorMover::pack_early(int bucket) {
  move_to_slots(bucket, layout().buckets()[bucket].parameters);
}

void TensorMover::move_to_slots(int bucket, const std::vector<int>& indices) {
  const at::NoGradGuard no_grad;
  std::vector<Write> writes;
  for (int index : indices) {
    at::Tensor gradient = sendable(registry_[index]);
    if (gradient.defined() && !entries_[index].packed_in &&
        can_live_in_slot(registry_[index], gradient)) {
      writes.push_back({index, std::move(gradient)});
    }
  }
  if (writes.empty()) return;
  const Packing packing = prepare(bucket, writes);
  const at::Tensor& flat = packing.buffer.flat();
  pack(flat.device(), packing.from, flat.scalar_type(), 1, packing.spans);
  for (const Write& write : writes) move_into_slot(packing.buffer, write);
  has_written_gradients_ = true;
}

void TensorMover::pack_divided(int bucket, const Bits& sure_to_travel, double divisor) {
  const at::NoGradGuard no_grad;
  const std::vector<int>& indices = layout().buckets()[bucket].parameters;
  std::vector<Write> writes;
  for (int index : indices) {
    if (!sure_to_travel[index] || entries_[index].packed_in) continue;
    at::Tensor gradient = sendable(registry_[index]);
    if (gradient.defined()) writes.push_back({index, std::move(gradient)});
  }
  const c10::Device device = registry_[indices.front()].signature.device;
  streams_.join(device);  // The event below must follow the bucket's earlier packs too.
  if (!writes.empty()) {
    const Packing packing = prepare_on_current_stream(bucket, writes);
    pack(device, packing.from, packing.buffer.flat().scalar_type(), 1.0 / divisor, packing.spans);
    for (const Write& write : writes) {
      move_into_slot(packing.buffer, write);
      note_sent(packing.buffer, write.index);
      entries_[write.index].packed_in = packing.buffer.shared_from_this();
    }
  }
  if (!device.is_cpu()) pack_events_.insert_or_assign(bucket, Streams::record_on_current(device));
}

void TensorMover::launch(int bucket, const Plan& plan, double divisor) {
  std::vector<Write> writes;
  writes.reserve(layout().buckets()[bucket].parameters.size());
  for (int index : layout().buckets()[bucket].parameters) {
    if (!plan[index]) continue;
    left_out_means_.reset(index);
    if (entries_[index].packed_in || !plan.takes_from(connection_.ranks.rank, index)) {
      writes.push_back({index, entries_[index].sent, /*needs_packing=*/false});
    } else {
      writes.push_back({index, sendable(registry_[index])});
    }
  }
  if (writes.empty()) return;

  RECORD_USER_SCOPE("flexreduce::launch");
  const at::NoGradGuard no_grad;
  const auto has_gradient_to_pack = [](const Write& write) {
    return write.needs_packing && write.gradient.defined();
  };
  // A collective follows all that is queued on the current stream, which by now may be the rest of
  // backward. If only zeros are left to write, it need follow no more than the earlier pack.
  const auto pack_event = pack_events_.extract(bucket);
  const bool uses_side_stream =
      pack_event && std::none_of(writes.begin(), writes.end(), has_gradient_to_pack);
  c10::OptionalStreamGuard on_side_stream;
  if (uses_side_stream)
    on_side_stream.reset_stream(Streams::side_stream_after(pack_event.mapped()));
  Packing packing =
      uses_side_stream ? prepare_on_current_stream(bucket, writes) : prepare(bucket, writes);
  bring_over_packed(writes, packing.buffer);
  const auto member = [this](int index) {
    return BucketMember{registry_[index].tensor, registry_[index].signature.real_sizes};
  };
  const double hook_scale = scaled_means_.total_weight() ? group_.size() / divisor : 1;
  transport_->start({bucket, layout(), plan, packing.buffer.flat(), packing.from,
                     std::move(packing.spans), 1.0 / divisor, hook_scale, member});
  for (const Write& write : writes) {
    if (!has_gradient_to_pack(write)) continue;
    move_into_slot(packing.buffer, write);
    note_sent(packing.buffer, write.index);
  }
}

// The bucket gets another buffer if the user holds an old gradient in a slot that is written only
// now. What was packed before must then move too.
void TensorMover::bring_over_packed(const std::vector<Write>& writes, BucketStorage& buffer) {
  std::vector<Span> spans;
  std::vector<std::shared_ptr<BucketStorage>> earlier_buffers;
  for (const Write& write : writes) {
    Entry& entry = entries_[write.index];
    std::shared_ptr<BucketStorage> earlier = std::move(entry.packed_in);
    if (!earlier || earlier.get() == &buffer) continue;
    const Slot& slot = layout().slot(write.index);
    spans.push_back({earlier->address(slot), buffer.address(slot), slot.count});
    entry.lives_in_slot = false;
    earlier_buffers.push_back(std::move(earlier));
  }
  const at::Tensor& flat = buffer.flat();
  if (!spans.empty()) pack(flat.device(), flat.scalar_type(), flat.scalar_type(), 1, spans);
}

void TensorMover::note_sent(BucketStorage& buffer, int index) {
  Parameter& parameter = registry_[index];
  Entry& entry = entries_[index];
  entry.sent = parameter.grad();
  entry.whole_sent = parameter.whole_grad();
  entry.lives_in_slot = buffer.holds(layout().slot(index), entry.sent);
  entry.is_sent_fresh = parameter.is_fresh;
  entry.sent_storage = Entry::storage_of(entry.sent);
  if (entry.lives_in_slot || !is_part_of_flat_buffer(parameter, entry.sent)) {
    entry.sent_version = entry.whole_sent._version();
  }
}

void TensorMover::finish_writing() {
  streams_.join_all();
  protect_written_buckets();
}

void TensorMover::finish_sending() {
  // The caller's stream follows the late gradients and the packs, then the collectives.
  finish_writing();
  transport_->finish();
}

// A bucket may have been allocated on another stream, and a new layout frees it.
void TensorMover::protect_written_buckets() {
  for (const at::Tensor& flat : std::exchange(written_, {})) Streams::protect(flat);
}

}  // namespace flexreduce
