#include "autograd/casts.h"

#include <torch/csrc/autograd/generated/Functions.h>

namespace flexreduce {

bool is_cast(const Node& node) {
  return !is_accumulator(node) &&
         typeid(node) == typeid(torch::autograd::generated::ToCopyBackward0);
}

std::vector<Cast> find_casts(const IdsByTensor& ids) {
  // A node on another device may be running now, on that device's thread, so it cannot be hooked.
  const NodePtr running = torch::autograd::get_current_node();
  const c10::Device device =
      running->num_inputs() ? running->input_metadata(0).device() : c10::kCPU;
  std::vector<Cast> casts;
  for_each_node([&](Node& node) {
    if (!is_cast(node)) return;
    Node* const accumulator = node.next_edge(0).function.get();
    const auto id = accumulator ? ids.find(leaf_of(*accumulator)) : ids.end();
    // The engine orders the two nodes' streams only for a gradient that it passes on itself.
    if (id != ids.end() && &node != running.get() && node.input_metadata(0).device() == device &&
        node.stream() == accumulator->stream()) {
      casts.push_back({&node, accumulator, id->second});
    }
  });
  if (casts.empty()) return casts;

  // For each accumulator: itself if it runs in this task, and each edge that leads to it.
  ska::flat_hash_map<const Node*, std::pair<bool, int>> seen;
  for_each_node([&](const Node& node) {
    if (is_accumulator(node)) seen[&node].first = true;
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      if (edge.is_valid() && is_accumulator(*edge.function)) ++seen[edge.function.get()].second;
    }
  });
  const auto is_not_alone = [&](const Cast& cast) {
    return seen[cast.accumulator] != std::pair(true, 1);
  };
  casts.erase(std::remove_if(casts.begin(), casts.end(), is_not_alone), casts.end());
  return casts;
}

}  // namespace flexreduce
