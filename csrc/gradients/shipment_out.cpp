// The way out: from `.grad` into a bucket, and on to the transport.
#include <ATen/record_function.h>

#include "gradients/shipment.h"
#include "kernels/pack.h"

namespace flexreduce {

struct Shipment::Packing {
  void run(double scale) const { pack(buffer.flat().device(), from, to(), scale, spans); }
  c10::ScalarType to() const { return buffer.flat().scalar_type(); }

  Buffer& buffer;
  c10::ScalarType from;
  std::vector<Span> spans;
  std::vector<at::Tensor> copies;  // Of the gradients that a kernel could not read as they were.
};

Shipment::Shipment(Context context, double divisor, std::vector<c10::Stream> caller_streams)
    : registry_(context.registry),
      schedule_(context.schedule),
      buffers_(context.buffers),
      route_(context.route),
      channel_(context.channel),
      keeps_gradients_apart_(context.keeps_gradients_apart),
      scale_(1 / divisor),
      streams_(std::move(caller_streams)),
      entries_(registry_.size()) {
  registry_.check_signatures();
  route_.foreign.restart();
}

void Shipment::before_accumulating(Parameter& parameter) {
  Entry& entry = entries_[parameter.index];
  if (entry.sent.defined() && !entry.is_aside && parameter.grad().is_same(entry.sent)) {
    parameter.grad().reset();
    entry.is_aside = true;
  } else if (has_stowed_ && parameter.grad().defined()) {
    // Autograd is about to add to a slot that another stream may still be filling.
    streams_.join(parameter.signature.device);
  }
}

at::Tensor Shipment::sendable(Parameter& parameter) const {
  if (is_shadow_) return {};
  const at::Tensor& gradient = parameter.grad();
  const bool is_dense = gradient.defined() && gradient.layout() == at::kStrided;
  return is_dense && parameter.is_agreed ? gradient : at::Tensor();
}

bool Shipment::can_live_in_slot(const Parameter& parameter, const at::Tensor& gradient) const {
  const Signature& signature = parameter.signature;
  if (keeps_gradients_apart_ || parameter.is_hoarded || signature.real_count == 0 ||
      registry_.wire_dtype(signature) != signature.real_dtype()) {
    return false;
  }
  if (!gradient.defined() || gradient.requires_grad() || !gradient.has_storage()) return true;
  // A gradient that the user has placed, as in a flat buffer of their own, stays where it is.
  return !gradient.is_view() &&
         (parameter.is_fresh || Buffer::lender_of(gradient) || gradient.storage().use_count() == 1);
}

Bits Shipment::holding() {
  Bits held;
  for (int index = 0; index < registry_.size(); ++index) {
    if (sendable(registry_[index]).defined()) held.set(index);
  }
  return held;
}

Shipment::Packing Shipment::prepare(int bucket, const std::vector<Write>& writes) {
  const Signature& first = registry_[writes.front().index].signature;
  // The pack follows the gradients' producers, and the optimizer's last read of the bucket.
  streams_.join(first.device);
  Packing packing{
      buffers_.writable(bucket, writes, route_.shared.get()), first.real_dtype(), {}, {}};
  if (!first.device.is_cpu()) {
    Streams::follow_recorded(packing.buffer);
    written_.push_back(packing.buffer.flat());
  }
  packing.spans.reserve(writes.size());
  for (const Write& write : writes) {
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

void Shipment::settle_in_slot(Buffer& buffer, const Write& write) {
  Parameter& parameter = registry_[write.index];
  const Slot& slot = layout().slot(write.index);
  const at::Tensor& gradient = write.gradient;
  if (parameter.is_fresh && !gradient.unsafeGetTensorImpl()->version_counter().unique() &&
      !gradient.requires_grad() && !gradient.is_view()) {
    // It may share a counter with other gradients, whose changes would then look like its own.
    gradient.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(0));
  }
  if (buffer.holds(slot, gradient) || !can_live_in_slot(parameter, gradient)) return;
  if (!gradient.requires_grad() && parameter.signature.is_plain(gradient)) {
    buffer.move_in(slot, gradient);
  } else {
    parameter.grad() = buffer.lease(slot, parameter.signature);
  }
}

void Shipment::stow(int bucket) {
  const at::NoGradGuard no_grad;
  std::vector<Write> writes;
  for (int index : layout().buckets()[bucket].parameters) {
    at::Tensor gradient = sendable(registry_[index]);
    if (gradient.defined() && can_live_in_slot(registry_[index], gradient)) {
      writes.push_back({index, std::move(gradient)});
    }
  }
  if (writes.empty()) return;
  const Packing packing = prepare(bucket, writes);
  packing.run(1);
  for (const Write& write : writes) settle_in_slot(packing.buffer, write);
  has_stowed_ = true;
}

void Shipment::launch(int bucket, const Plan& plan) {
  std::vector<Write> writes;
  writes.reserve(layout().buckets()[bucket].parameters.size());
  for (int index : layout().buckets()[bucket].parameters) {
    if (!plan.slots[index]) continue;
    // A gradient that nobody foresaw, in a slot that the peer alone fills, is left for the repair.
    const bool is_only_received = plan.received_by(channel_->team.rank)[index];
    writes.push_back({index, is_only_received ? at::Tensor() : sendable(registry_[index])});
  }
  if (writes.empty()) return;

  RECORD_USER_SCOPE("flexreduce::launch");
  const at::NoGradGuard no_grad;
  Packing packing = prepare(bucket, writes);
  if (route_.hook) {
    send_by_hook(bucket, packing);
  } else if (route_.shared) {
    send_shared(bucket, packing);
  } else {
    send_by_group(bucket, plan, packing);
  }
  for (const Write& write : writes) {
    if (!write.gradient.defined()) continue;
    settle_in_slot(packing.buffer, write);
    Entry& entry = entries_[write.index];
    entry.sent = registry_[write.index].grad();
    entry.lives_in_slot = packing.buffer.holds(layout().slot(write.index), entry.sent);
    entry.sent_storage = Entry::storage_of(entry.sent);
    entry.sent_version = entry.sent._version();
  }
}

void Shipment::send_by_group(int bucket, const Plan& plan, const Packing& packing) {
  packing.run(scale_);  // Dividing first keeps a half-precision sum in range.
  const at::Tensor& flat = packing.buffer.flat();
  route_.foreign.as_ours([&] {
    for (const Run& run : layout().runs(bucket, plan.slots - plan.one_way[0] - plan.one_way[1])) {
      route_.group.start_sum(flat.narrow(0, run.offset, run.count));
    }
    for (int sender : {0, 1}) {
      for (const Run& run : layout().runs(bucket, plan.one_way[sender])) {
        route_.group.start_one_way(flat.narrow(0, run.offset, run.count), sender, bucket);
      }
    }
  });
}

void Shipment::send_by_hook(int bucket, const Packing& packing) {
  packing.run(1);  // The hook divides.
  std::vector<size_t> offsets, lengths;
  std::vector<c10::IntArrayRef> sizes;
  std::vector<at::Tensor> parameters;
  for (int index : layout().buckets()[bucket].parameters) {
    offsets.push_back(layout().slot(index).offset);
    lengths.push_back(layout().slot(index).count);
    sizes.emplace_back(registry_[index].signature.real_sizes);
    parameters.push_back(registry_[index].tensor);
  }
  const at::Tensor& flat = packing.buffer.flat();
  c10d::GradBucket grad_bucket(bucket, layout().buckets().size(), flat, offsets, lengths, sizes,
                               parameters, std::nullopt);
  route_.foreign.as_ours([&] { hook_calls_.push_back({route_.hook->runHook(grad_bucket), flat}); });
}

void Shipment::send_shared(int bucket, Packing& packing) {
  double weight = scale_;
  if (packing.from != packing.to()) {
    packing.run(std::exchange(weight, 1));
    for (Span& span : packing.spans) span.source = span.source ? span.target : nullptr;
  }
  const Buffer& buffer = packing.buffer;
  route_.shared->post({bucket, buffer.shared_block(), buffer.values(), packing.to(),
                       buffer.flat().numel(), weight, std::move(packing.spans)});
}

void Shipment::drain() {
  if (route_.shared) declined_ = route_.shared->drain();
}

void Shipment::finish_sending() {
  for (const SharedSum::Offer& offer : declined_) {
    pack(c10::kCPU, offer.dtype, offer.dtype, offer.weight, offer.slots);
    route_.group.start_sum(buffers_[offer.bucket].flat());
    ran_out_of_shared_memory_ = true;
  }
  // The caller's stream follows the late gradients and the packs, then the collectives.
  streams_.join_all();
  route_.group.finish_sums();
  // A bucket may have been allocated on another stream, and a new layout frees it.
  for (const at::Tensor& flat : written_) Streams::protect(flat);
  for (const auto& [future, flat] : hook_calls_) {
    route_.group.await(future);
    const at::Tensor result = route_.hook->parseHookResult(future->value());
    TORCH_CHECK(result.numel() == flat.numel(), "the comm hook returned ", result.numel(),
                " elements for a bucket of ", flat.numel());
    if (result.const_data_ptr() != flat.const_data_ptr()) flat.copy_(result.reshape({-1}));
  }
}

}  // namespace flexreduce
