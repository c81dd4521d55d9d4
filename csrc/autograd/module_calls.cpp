#include "autograd/module_calls.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <deque>
#include <map>

namespace flexreduce {
namespace {

// Nothing shows when a graph is freed, so old notes are dropped. A backward through a graph that is
// older still enters each module by its outputs, where FSDP2 has hooks of its own.
constexpr size_t kMostNotes = 1 << 16;

using Place = std::pair<uint64_t, uint64_t>;         // A thread, and a sequence number.
std::map<Place, std::shared_ptr<ModuleCall>> notes;  // Each holds from its place to the next.
std::deque<Place> oldest_notes_first;

const std::shared_ptr<ModuleCall>& call_that_made(const Node& node) {
  static const std::shared_ptr<ModuleCall> none;
  auto note = notes.upper_bound({node.thread_id(), node.sequence_nr()});
  if (note == notes.begin() || (--note)->first.first != node.thread_id()) return none;
  return note->second;
}

bool is_within(const ModuleCall* inner, const ModuleCall* outer) {
  while (inner && inner != outer) inner = inner->caller.get();
  return inner == outer;
}

}  // namespace

void set_running_call(std::shared_ptr<ModuleCall> call) {
  const Place place{at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
  if (!notes.insert_or_assign(place, std::move(call)).second) return;
  oldest_notes_first.push_back(place);
  if (oldest_notes_first.size() <= kMostNotes) return;
  notes.erase(oldest_notes_first.front());
  oldest_notes_first.pop_front();
}

CallsInGraph find_calls(const std::vector<NodePtr>& roots, bool lists_all_nodes) {
  CallsInGraph found;
  ska::flat_hash_set<const Node*> seen, entries;
  std::vector<std::pair<const Node*, const ModuleCall*>> pending;
  const auto visit = [&](const NodePtr& node, const ModuleCall* coming_from) {
    const bool is_new = seen.insert(node.get()).second;
    if (is_accumulator(*node)) {
      if (is_new && leaf_of(*node)) {
        found.leaves.push_back(static_cast<torch::autograd::AccumulateGrad&>(*node).variable);
      }
      return;
    }
    const std::shared_ptr<ModuleCall>& call = call_that_made(*node);
    if (is_new) pending.emplace_back(node.get(), call.get());
    const bool is_entry = call && (lists_all_nodes || !is_within(coming_from, call.get()));
    if (is_entry && entries.insert(node.get()).second) found.entries.emplace_back(node, call);
  };
  for (const NodePtr& root : roots) visit(root, nullptr);
  while (!pending.empty()) {
    const auto [node, call] = pending.back();
    pending.pop_back();
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.function) visit(edge.function, call);
    }
  }
  return found;
}

}  // namespace flexreduce
