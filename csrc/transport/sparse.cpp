#include "transport/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

namespace flexreduce {
namespace {

// Every rank's rows, joined in rank order. A gather needs equal sizes, so each is padded first.
at::Tensor gather_rows(const at::Tensor& mine, const std::vector<int64_t>& counts,
                       std::vector<int64_t> row_sizes, const at::TensorOptions& options,
                       Group& group) {
  row_sizes.insert(row_sizes.begin(), *std::max_element(counts.begin(), counts.end()));
  const at::Tensor padded = at::zeros(row_sizes, options);
  if (padded.numel() == 0) return padded;
  if (mine.defined()) padded.narrow(0, 0, mine.size(0)).copy_(mine);
  const at::Tensor all = padded.is_complex()
                             ? at::view_as_complex(group.gather(at::view_as_real(padded)))
                             : group.gather(padded);
  std::vector<at::Tensor> rows = all.unbind();
  for (size_t rank = 0; rank < rows.size(); ++rank) {
    rows[rank] = rows[rank].narrow(0, 0, counts[rank]);
  }
  return at::cat(rows);
}

}  // namespace

at::Tensor sum_sparse(const at::Tensor& mine, double scale, at::IntArrayRef sizes,
                      const at::TensorOptions& options, Channel& channel, Group& group) {
  // Each rank's number of rows, then a bit for its number of sparse dimensions.
  std::vector<int64_t> counts(channel.ranks.size() + 1);
  at::Tensor local;
  if (mine.defined()) {
    local = mine.detach().coalesce();
    counts[channel.ranks.rank] = local._nnz();
    counts.back() = int64_t{1} << local.sparse_dim();
  }
  counts = from_bytes<int64_t>(channel.exchange(Topic::kDetail, to_bytes(counts)));
  const int dimensions = __builtin_ctzll(counts.back());
  counts.pop_back();
  TORCH_CHECK(!local.defined() || local.sparse_dim() == dimensions,
              "its sparse gradient has a different number of sparse dimensions on another rank");

  at::Tensor indices, values;
  if (local.defined()) {
    indices = local._indices().t();
    values = local._values() * scale;  // Not in place: autograd may share the values.
  }
  indices = gather_rows(indices, counts, {dimensions}, options.dtype(at::kLong), group);
  values = gather_rows(values, counts, sizes.slice(dimensions).vec(), options, group);
  return at::_sparse_coo_tensor_unsafe(indices.t().contiguous(), values, sizes,
                                       options.layout(at::kSparse))
      .coalesce();
}

}  // namespace flexreduce
