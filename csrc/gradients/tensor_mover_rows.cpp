// Split embedding tables: their parts go into `.grad`, and the rows that were looked up are summed.
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include "gradients/tensor_mover.h"
#include "kernels/pack.h"

namespace flexreduce {
namespace {

// Autograd may have given the same memory to another node. The engine's list of outputs and the
// hook's copy of it have a reference each.
bool is_unshared(const at::Tensor& gradient) {
  if (gradient.use_count() > 2) return false;
  if (!gradient.is_view()) return gradient.storage().use_count() == 1;
  return gradient._base().use_count() == 1 && gradient.storage().use_count() == 2 &&
         gradient.storage().nbytes() == gradient.nbytes();
}

}  // namespace

bool TensorMover::can_add(Parameter& table, const at::Tensor& gradient) {
  const auto is_ordinary = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && has_own_memory(tensor) && !tensor.requires_grad();
  };
  return table.tensor.requires_grad() && is_ordinary(gradient) &&
         (!table.grad().defined() || is_ordinary(table.grad()));
}

void TensorMover::add_to_table(Parameter& table, const at::Tensor& gradient, TablePart part,
                               std::optional<double> divisor) {
  has_written_gradients_ = true;
  prepare_grad_for_addition(table);
  const auto lookups = lookups_.find(table.index);
  const bool stays_in_rows = part == TablePart::kLookup && lookups != lookups_.end() &&
                             (!table.grad().defined() || lookups->second.is_sum(table.grad()));
  if (table.grad().defined()) {
    table.grad().add_(gradient);
  } else if (can_add_narrow(table, gradient)) {
    table.is_fresh = true;
    add_narrow(table, gradient, divisor);
  } else {
    const bool can_keep = table.signature.is_plain(gradient) && is_unshared(gradient);
    table.set_grad(can_keep ? gradient.detach() : table.signature.empty().copy_(gradient));
    table.is_fresh = true;
  }
  if (stays_in_rows) lookups->second.note_sum(table.grad());
  streams_.note(table.signature.device);
}

bool TensorMover::has_only_rows(Parameter& parameter) const {
  const auto lookups = lookups_.find(parameter.index);
  return lookups != lookups_.end() && lookups->second.is_sum(parameter.grad());
}

Bits TensorMover::rows_looked_up(int table) {
  const auto lookups = lookups_.find(table);
  return lookups == lookups_.end() ? Bits() : lookups->second.rows(schedule_.specs()[table].rows);
}

void TensorMover::sum_rows(const Rows& rows, double divisor) {
  RECORD_USER_SCOPE("flexreduce::rows");
  const at::NoGradGuard no_grad;
  std::map<int, Rows> by_kind;
  for (const auto& entry : rows) by_kind[schedule_.specs()[entry.first].kind].insert(entry);
  lookups_.clear();
  for (const auto& kind : by_kind) sum_rows_of_one_kind(kind.second, 1.0 / divisor);
}

void TensorMover::sum_rows_of_one_kind(const Rows& rows, double scale) {
  const Signature& first = registry_[rows.begin()->first].signature;
  std::vector<at::Tensor> indices;
  std::vector<int64_t> counts;
  for (const auto& [index, own] : rows) {
    check_can_receive(registry_[index]);
    indices.push_back(index_tensor(own, first.device));
    counts.push_back(indices.back().numel() * registry_[index].signature.sizes[1]);
  }
  const at::Tensor flat =
      at::empty({std::accumulate(counts.begin(), counts.end(), int64_t{0})},
                c10::TensorOptions(registry_.wire_dtype(first)).device(first.device));
  const std::vector<at::Tensor> parts = flat.split_with_sizes(counts);

  size_t at = 0;
  for (const auto& entry : rows) {
    const at::Tensor rest = std::move(entries_[entry.first].rest);
    const at::Tensor mine = rest.defined() ? rest.index_select(0, indices[at]) : rest;
    const Span span{mine.defined() ? mine.const_data_ptr() : nullptr, parts[at].data_ptr(),
                    counts[at]};
    pack(first.device, first.dtype, flat.scalar_type(), scale, span);
    ++at;
  }
  if (flat.numel() > 0) group_.start_sum(flat);
  for (const auto& entry : rows) {
    if (!has_joined_ && !entries_[entry.first].is_published) publish_zeros(registry_[entry.first]);
  }
  group_.finish_started();
  if (has_joined_) return;

  at = 0;
  for (const auto& entry : rows) {
    Parameter& table = registry_[entry.first];
    const at::Tensor means = parts[at].view({indices[at].numel(), table.signature.sizes[1]});
    table.grad().index_add_(0, indices[at++], means.to(first.dtype));
    table.is_fresh = false;
    table.note_grad_is_mean();
  }
}

// The slot is allocated in any case, so using it lets the lookups' gradient be freed.
void TensorMover::publish_zeros(Parameter& table) {
  table.whole_grad().reset();
  if (!can_live_in_slot(table, {})) {
    table.set_grad(table.signature.empty().zero_());
    return;
  }
  const Slot& slot = layout().slot(table.index);
  BucketStorage& buffer = prepare(slot.bucket, {{table.index, {}}}).buffer;
  protect_written_buckets();
  table.set_grad(buffer.lease(slot, table.signature).zero_());
}

}  // namespace flexreduce
