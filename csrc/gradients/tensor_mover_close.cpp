// The close of a round: the means go from the buckets to `.grad`, and late gradients are repaired.
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/variable.h>

#include <map>

#include "gradients/tensor_mover.h"
#include "kernels/pack.h"
#include "transport/sparse.h"

namespace flexreduce {
namespace {

// Copies means out of flat memory into gradients, with one kernel.
class Delivery {
 public:
  explicit Delivery(const at::Tensor& flat) : flat_(flat) {}

  // Returns the tensor that will hold the mean: `own`, unless autograd has made that one (it
  // `is_fresh`) and shares its memory with other tensors.
  at::Tensor add(const Signature& signature, const at::Tensor& own, bool is_fresh, int64_t offset) {
    const bool can_overwrite =
        own.defined() && own.has_storage() && !own.requires_grad() &&
        (!is_fresh || !has_own_memory(own) || own.storage().use_count() == 1);
    const at::Tensor target = can_overwrite && signature.is_plain(own) ? own : signature.empty();
    if (can_overwrite) Streams::protect(own);  // It was allocated on the stream that made it.
    if (can_overwrite && !target.is_same(own)) copies_back_.emplace_back(target, own);
    // After `create_graph=True` the mean has this rank's derivative, which a later round averages.
    if (own.defined() && own.grad_fn()) {
      torch::autograd::impl::set_gradient_edge(target, torch::autograd::impl::gradient_edge(own));
    }
    dtype_ = signature.real_dtype();
    spans_.push_back({static_cast<const char*>(flat_.const_data_ptr()) + offset * flat_.itemsize(),
                      target.data_ptr(), signature.real_count});
    return can_overwrite ? own : target;
  }

  void run() const {
    if (!spans_.empty()) pack(flat_.device(), flat_.scalar_type(), dtype_, 1, spans_);
    for (const auto& [plain, own] : copies_back_) own.copy_(plain);
  }

 private:
  const at::Tensor& flat_;
  c10::ScalarType dtype_ = at::kFloat;
  std::vector<Span> spans_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_back_;
};

// In place, unless a part has a graph, which the sum must keep.
at::Tensor add_parts(const at::Tensor& first, const at::Tensor& second) {
  if (!first.grad_fn() && !second.grad_fn()) return first.add_(second);
  const at::AutoGradMode with_graph(true);
  return first.add(second);
}

}  // namespace

std::optional<std::string> TensorMover::fill_close_message(CloseMessage& message) {
  std::optional<std::string> error;
  const auto refuse = [&](const Parameter& parameter, const char* what) {
    error =
        c10::str("the gradient of '", parameter.name, "' on ", connection_.ranks.my_name(), what);
  };
  const Abilities abilities = transport_->abilities();
  const Parameter* updated = nullptr;
  message.set_if(CloseMessage::kNewParameters, !has_joined_ && registry_.has_new_parameters());
  for (int index = 0; index < registry_.size() && !has_joined_; ++index) {
    registry_.prefetch(index);
    if (const size_t ahead = index + 8; ahead < entries_.size()) {
      __builtin_prefetch(entries_[ahead].sent.unsafeGetTensorImpl());
      __builtin_prefetch(&entries_[ahead].sent.unsafeGetTensorImpl()->version_counter());
    }
    Parameter& parameter = registry_[index];
    Entry& entry = entries_[index];
    if (entry.is_published || !parameter.is_agreed) continue;
    // A comm hook may step the optimizer, since it has the mean.
    if (entry.update_watch.was_updated_by_own_hook() ||
        (abilities.allows_repair && entry.update_watch.has_new_version(parameter))) {
      updated = &parameter;
    }
    const at::Tensor& gradient = parameter.grad();
    if (entry.sent.defined()) {
      message.sent.set(index);
      if (entry.has_changed() || !(entry.is_aside || gradient.is_same(entry.sent))) {
        refuse(parameter,
               " was changed during backward, after it had been sent. Change it after backward "
               "returns, or in a hook on that parameter");
      }
      if (!entry.is_aside) continue;
    }
    if (!gradient.defined()) continue;
    entry.rest = gradient;
    Streams::protect(gradient);  // The repair reads it on this stream, and then frees it.
    if (left_out_means_[index]) continue;
    if (has_only_rows(parameter)) {
      message.only_rows.set(index);
      continue;
    }
    if (gradient.is_sparse() && schedule_.experts().find(index)) {
      refuse(parameter,
             " is sparse, which an expert's may not be. Build that layer with sparse=False");
    }
    (gradient.is_sparse() ? message.sparse : message.leftover).set(index);
    if (!abilities.allows_repair && !gradient.is_sparse() && layout().slotted()[index]) {
      refuse(parameter,
             " arrived after its bucket had gone to the comm hook, which can run only once per "
             "step. Run the inner backward that makes it from a torch.autograd.Function, or "
             "remove the hook");
    }
  }
  if (const Parameter* const expert = registry_.changed_expert()) {
    error = c10::str("the expert '", expert->name, "' was resized, cast or moved on ",
                     connection_.ranks.my_name(),
                     " after wrapping, so its gradient was not "
                     "averaged. Make that change before wrapping, or wrap the model again");
  }
  for (const auto& entry : lookups_) message.looked_up.set(entry.first);
  if (abilities.averages_beyond_group) add_slots_of_other_replicas(message.sent);
  if (updated && connection_.ranks.size() > 1) {
    error =
        c10::str("parameter '", updated->name, "' was changed during backward on ",
                 connection_.ranks.my_name(),
                 ", before its gradient had been averaged, so the replicas may now differ. Step "
                 "the optimizer after backward returns and not in a gradient hook, and go on "
                 "from the last checkpoint");
  }
  return error;
}

// No message says which gradients the replicas beyond the group had, so only the means can show it.
void TensorMover::add_slots_of_other_replicas(Bits& sent) {
  if (!(layout().slotted() - sent).any()) return;
  finish_sending();
  for (size_t bucket = 0; bucket < layout().buckets().size(); ++bucket) {
    std::vector<int> indices;
    std::vector<at::Tensor> answers;
    for (int index : layout().buckets()[bucket].parameters) {
      if (sent[index] || !registry_[index].tensor.requires_grad()) continue;
      const Slot& slot = layout().slot(index);
      indices.push_back(index);
      answers.push_back(buckets_[bucket].flat().narrow(0, slot.offset, slot.count).any());
    }
    if (indices.empty()) continue;
    const at::Tensor is_used = at::stack(answers).cpu();
    for (size_t at = 0; at < indices.size(); ++at) {
      if (is_used.const_data_ptr<bool>()[at]) sent.set(indices[at]);
    }
  }
}

void TensorMover::publish(const Bits& slots) {
  const at::NoGradGuard no_grad;
  finish_sending();
  for (size_t bucket = 0; bucket < layout().buckets().size(); ++bucket) {
    publish_bucket(static_cast<int>(bucket), slots);
  }
}

void TensorMover::publish_bucket(int bucket, const Bits& sent) {
  const std::vector<int>& indices = layout().buckets()[bucket].parameters;
  if (std::none_of(indices.begin(), indices.end(), [&](int index) { return sent[index]; })) return;
  BucketStorage& buffer = buckets_[bucket];
  Delivery delivery(buffer.flat());
  for (int index : indices) {
    if (!sent[index]) continue;
    Parameter& parameter = registry_[index];
    // This rank has changed the parameter, and every rank is about to raise if the others have not.
    if (!parameter.is_agreed && parameter.tensor.requires_grad()) continue;
    check_can_receive(parameter);
    Entry& entry = entries_[index];
    const Slot& slot = layout().slot(index);
    if (entry.lives_in_slot) {
      if (entry.is_aside) parameter.whole_grad() = entry.whole_sent;
    } else if (!entry.sent.defined() && can_live_in_slot(parameter, {})) {
      parameter.set_grad(buffer.lease(slot, parameter.signature));
    } else {
      parameter.set_grad(
          delivery.add(parameter.signature, entry.sent, entry.is_sent_fresh, slot.offset));
    }
    if (!entry.rest.defined()) {  // Otherwise the repair has yet to finish this gradient.
      parameter.is_fresh = false;
      parameter.note_grad_is_mean();
    }
    entry.is_published = true;
  }
  delivery.run();
}

void TensorMover::check_can_receive(const Parameter& parameter) const {
  if (parameter.is_agreed || has_joined_) return;
  throw Fault(Fault::kLost,
              c10::str("parameter '", parameter.name, "' was resized, cast or moved on ",
                       connection_.ranks.my_name(),
                       " alone, and other ranks train it. Make the same change on "
                       "every rank"));
}

std::vector<GradientSpec> TensorMover::agree_on_new_parameters() {
  registry_.agree_on_new_parameters(connection_.channel());
  entries_.resize(registry_.size());
  return registry_.specs();
}

void TensorMover::repair(const Bits& dense, const Bits& sparse, double divisor, Batching batching) {
  RECORD_USER_SCOPE("flexreduce::repair");
  const double scale = 1.0 / divisor;
  const at::NoGradGuard no_grad;
  std::map<int, std::vector<int>> by_kind;
  dense.for_each([&](int index) {
    by_kind[batching == Batching::kEachAlone ? index : schedule_.specs()[index].kind].push_back(
        index);
  });
  for (const auto& kind : by_kind) repair_dense(kind.second, scale);

  sparse.for_each([&](int index) {
    Parameter& parameter = registry_[index];
    const Signature& signature = parameter.signature;
    check_can_receive(parameter);
    const at::Tensor mine = std::move(entries_[index].rest);
    const at::Tensor mean = sum_sparse(mine, scale, signature.sizes,
                                       c10::TensorOptions(signature.dtype).device(signature.device),
                                       connection_.channel(), group_);
    sparse_bytes_ += mean._values().nbytes() + mean._indices().nbytes();
    if (!has_joined_) parameter.set_grad(mean);
  });
}

void TensorMover::repair_dense(const std::vector<int>& indices, double scale) {
  const Signature& first = registry_[indices.front()].signature;
  int64_t count = 0;
  for (int index : indices) count += registry_[index].signature.real_count;
  const at::Tensor flat =
      at::empty({count}, c10::TensorOptions(registry_.wire_dtype(first)).device(first.device));

  std::vector<Span> spans;
  std::vector<at::Tensor> sources;
  char* target = static_cast<char*>(flat.data_ptr());
  for (int index : indices) {
    check_can_receive(registry_[index]);
    const Signature& signature = registry_[index].signature;
    const at::Tensor& rest = entries_[index].rest;
    if (rest.defined()) sources.push_back(signature.plain(rest));
    spans.push_back(
        {rest.defined() ? sources.back().const_data_ptr() : nullptr, target, signature.real_count});
    target += signature.real_count * flat.itemsize();
  }
  pack(first.device, first.real_dtype(), flat.scalar_type(), scale, spans);
  sources.clear();
  if (count > 0) group_.start_sum(flat, schedule_.specs()[indices.front()].partition);
  group_.finish_started();
  if (has_joined_) return;

  Delivery delivery(flat);
  std::vector<at::Tensor> means;
  int64_t offset = 0;
  for (int index : indices) {
    const Parameter& parameter = registry_[index];
    means.push_back(
        delivery.add(parameter.signature, entries_[index].rest, parameter.is_fresh, offset));
    offset += parameter.signature.real_count;
  }
  delivery.run();
  for (size_t at = 0; at < indices.size(); ++at) {
    Parameter& parameter = registry_[indices[at]];
    Entry& entry = entries_[indices[at]];
    // The mean is linear: the mean of the first parts plus the mean of the late parts.
    // The sum goes into the tensor that was `.grad` first, which the user may hold.
    if (!entry.is_published) {
      parameter.set_grad(means[at]);
    } else if (entry.sent.defined()) {
      parameter.set_grad(add_parts(parameter.grad(), means[at]));
    } else {
      parameter.set_grad(add_parts(means[at], parameter.grad()));
    }
    parameter.is_fresh = false;
    entry.rest.reset();
  }
}

void TensorMover::keep_leftovers() {
  const at::NoGradGuard no_grad;
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    Parameter& parameter = registry_[index];
    // A rank whose backward raised publishes nothing, and the user may hold the first `.grad`.
    if (entry.is_aside && !entry.is_published && !entry.is_sent_fresh && parameter.is_agreed) {
      const at::Tensor late = parameter.grad();
      parameter.set_grad(late.defined() ? add_parts(entry.sent, late) : entry.sent);
      parameter.is_fresh = false;
    }
    if (!entry.is_published || !entry.rest.defined() || !parameter.grad().defined()) continue;
    if (!entry.sent.defined() && !parameter.is_fresh && !entry.rest.is_sparse()) {
      parameter.set_grad(entry.rest.add_(parameter.grad()));
    } else {
      parameter.grad().add_(entry.rest);
    }
    parameter.is_fresh = false;
  }
  streams_.hand_back();
}

void TensorMover::drop_sent() {
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.sent.defined() && !entry.is_published) registry_[index].whole_grad().reset();
  }
}

}  // namespace flexreduce
