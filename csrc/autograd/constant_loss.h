// Knows the backward of a rank that has nothing to learn from.
#pragma once

#include "autograd/engine.h"

namespace flexreduce {

// Whether this loss is a zero that was made from single zeros, as `torch.zeros((),
// requires_grad=True)` and its scaled forms are. It reads values only once the graph is known to be
// that small, so an ordinary backward waits for no device. `is_parameter` tells a leaf that
// somebody trains.
template <class IsParameter>
bool is_fresh_zero(const at::Tensor& loss, IsParameter is_parameter) {
  constexpr size_t kMostNodes = 32;
  if (loss.numel() != 1 || !loss.requires_grad()) return false;
  std::vector<NodePtr> nodes{torch::autograd::impl::gradient_edge(loss).function};
  std::vector<at::Tensor> values{loss};
  for (size_t at = 0; at < nodes.size(); ++at) {
    // A custom Function may be a reentrant checkpoint, which hides its parameters.
    if (nodes.size() > kMostNodes || is_custom_function(*nodes[at])) return false;
    if (leaf_of(*nodes[at])) {
      const at::Tensor& leaf = static_cast<torch::autograd::AccumulateGrad&>(*nodes[at]).variable;
      if (leaf.numel() != 1 || is_parameter(leaf)) return false;
      values.push_back(leaf);
    }
    for (const torch::autograd::Edge& edge : nodes[at]->next_edges()) {
      if (edge.function) nodes.push_back(edge.function);
    }
  }
  return std::none_of(values.begin(), values.end(),
                      [](const at::Tensor& value) { return value.is_nonzero(); });
}

}  // namespace flexreduce
