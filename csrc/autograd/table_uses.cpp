#include "autograd/table_uses.h"

#include <torch/csrc/autograd/generated/Functions.h>

namespace flexreduce {
namespace {

using Lookup = torch::autograd::generated::EmbeddingBackward0;

// Undefined unless the node's gradient is sure to be zero outside these rows.
at::Tensor indices_of(Node& node) {
  auto& lookup = static_cast<Lookup&>(node);
  // Unpacking through a hook could recompute a checkpoint, and a post hook could edit the gradient.
  if (lookup.sparse || lookup.indices_.has_hooks() || !node.post_hooks().empty()) return {};
  try {
    const at::Tensor indices = lookup.indices_.unpack();
    const bool is_plain = indices.has_storage() && !indices.is_nested() &&
                          !indices.unsafeGetTensorImpl()->is_python_dispatch();
    return is_plain ? indices : at::Tensor();
  } catch (const c10::Error&) {  // The node has run, or will raise this itself.
    return {};
  }
}

}  // namespace

bool is_lookup(const Node& node) { return typeid(node) == typeid(Lookup); }

bool has_other_hooks(Node& accumulator) {
  const at::Tensor& table = static_cast<torch::autograd::AccumulateGrad&>(accumulator).variable;
  return !accumulator.tensor_pre_hooks().empty() || accumulator.pre_hooks().size() > 1 ||
         accumulator.post_hooks().size() > 1 || torch::autograd::impl::post_acc_grad_hooks(table);
}

std::vector<TableUses> find_table_uses(const std::vector<Node*>& lookups, const IdsByTensor& ids,
                                       c10::function_ref<bool(int id)> may_split) {
  std::vector<TableUses> tables;
  const auto table_behind = [&tables](const torch::autograd::Edge& edge) {
    return std::find_if(tables.begin(), tables.end(), [&](const TableUses& table) {
      return table.accumulator == edge.function.get();
    });
  };
  for (Node* lookup : lookups) {
    const torch::autograd::Edge& edge = lookup->next_edge(0);
    const auto id = edge.is_valid() ? ids.find(leaf_of(*edge.function)) : ids.end();
    if (id == ids.end() || !may_split(id->second) || has_other_hooks(*edge.function)) continue;
    at::Tensor indices = indices_of(*lookup);
    if (!indices.defined()) continue;
    auto table = table_behind(edge);
    if (table == tables.end())
      table = tables.insert(table, {id->second, edge.function.get(), {}, {}, {}});
    table->lookups.push_back(lookup);
    table->indices.push_back(std::move(indices));
  }
  if (tables.empty()) return tables;
  for_each_node([&](Node& node) {
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      const auto table = table_behind(edge);
      if (table == tables.end() || may_be_running_post_hooks(node) ||
          std::count(table->lookups.begin(), table->lookups.end(), &node)) {
        continue;
      }
      if (table->others.empty() || table->others.back() != &node) table->others.push_back(&node);
    }
  });
  return tables;
}

}  // namespace flexreduce
