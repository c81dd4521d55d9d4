#include "autograd/forecast.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <cstring>

namespace flexreduce {
namespace {

using torch::autograd::AccumulateGrad;

// Cheaper than `name`, which builds a string and may take the GIL.
bool is_custom_function(const Node& node) {
  thread_local ska::flat_hash_map<const char*, bool> answers;
  const char* type = typeid(node).name();
  const auto known = answers.find(type);
  if (known != answers.end()) return known->second;
  return answers[type] = std::strstr(type, "PyNode") || std::strstr(type, "CppNode");
}

std::pair<uint64_t, uint64_t> birth_of(const Node* node) {
  return {node->thread_id(), node->sequence_nr()};
}

}  // namespace

void History::note_reentry(const Node& suspended) {
  has_reentered = true;
  if (is_custom_function(suspended)) opaque_functions.insert(suspended.name());
}

Forecast::Forecast(Forwards& log, const IdsByTensor& ids, History& history, bool all_are_wary)
    : history_(history), states_(history.wary.size()) {
  survey(log, ids);
  if (opaque_nodes.empty()) return;
  tie();
  for (size_t id = 0; id < states_.size(); ++id) {
    if (all_are_wary || history_.wary[id]) wary_.push_back(static_cast<int>(id));
  }
  awaited_.insert(awaited_.end(), wary_.begin(), wary_.end());
  unfinished_opaque_ = opaque_nodes.size();
}

void Forecast::survey(Forwards& log, const IdsByTensor& ids) {
  for_each_node([&](Node& node) {
    if (is_accumulator(node)) {
      if (typeid(node) != typeid(AccumulateGrad)) return;
      const auto found =
          ids.find(static_cast<AccumulateGrad&>(node).variable.unsafeGetTensorImpl());
      if (found == ids.end()) return;
      accumulators.emplace_back(&node, found->second);
      ++states_[found->second].outer_marks;
      awaited_.push_back(found->second);
      return;
    }
    Forward* maker = log.maker_of(node);
    if (maker && !std::count(forwards.begin(), forwards.end(), maker)) forwards.push_back(maker);
    if (!is_custom_function(node)) return;
    const std::string name = node.name();
    has_new_function |= history_.known_functions.insert(name).second;
    if (history_.opaque_functions.count(name)) opaque_nodes.push_back(&node);
  });
}

// A use belongs to the newest node of the graph that is not newer than it, if that node is opaque.
// Nested Functions take sequence numbers too, so the use's own number may name no node.
void Forecast::tie() {
  std::vector<std::pair<uint64_t, uint64_t>> births;
  for_each_node([&](const Node& node) { births.push_back(birth_of(&node)); });
  std::sort(births.begin(), births.end());
  std::map<std::pair<uint64_t, uint64_t>, size_t> opaque_by_birth;
  for (size_t at = 0; at < opaque_nodes.size(); ++at)
    opaque_by_birth[birth_of(opaque_nodes[at])] = at;

  tied_.resize(opaque_nodes.size());
  for (const Forward* forward : forwards) {
    for (const Forward::Use& use : forward->hidden_uses) {
      const auto newer =
          std::upper_bound(births.begin(), births.end(), std::pair(forward->thread, use.node));
      if (newer == births.begin()) continue;
      const auto owner = opaque_by_birth.find(*std::prev(newer));
      if (owner == opaque_by_birth.end() || !forward->made(*opaque_nodes[owner->second])) continue;
      tied_[owner->second].push_back(use.id);
      ++states_[use.id].ties;
      awaited_.push_back(use.id);
    }
  }
}

bool Forecast::marked(int id) {
  if (id >= static_cast<int>(states_.size())) return false;
  State& state = states_[id];
  if (current_task() == task) return state.outer_marks-- > 0;
  history_.wary[id] = state.ties == 0 || (state.has_inner_mark && history_.wary[id]);
  state.has_inner_mark = true;
  return false;
}

std::vector<int> Forecast::finished(size_t opaque) {
  std::vector<int> ids = std::move(tied_[opaque]);
  for (int id : ids) --states_[id].ties;
  if (--unfinished_opaque_ == 0) ids.insert(ids.end(), wary_.begin(), wary_.end());
  return ids;
}

}  // namespace flexreduce
