#include "autograd/forecast.h"

#include <map>

namespace flexreduce {
namespace {

std::pair<uint64_t, uint64_t> creation_order_of(const Node* node) {
  return {node->thread_id(), node->sequence_nr()};
}

bool has_hook_of_user(Node& node) {
  const auto is_users = [](const auto& hook) {
    using Base = std::decay_t<decltype(*hook)>;
    return !dynamic_cast<const EagerHook<Base>*>(hook.get());
  };
  if (!node.tensor_pre_hooks().empty() || node.tensor_post_acc_grad_hooks()) return true;
  // An accumulator of a wrapper's parameter has one hook of ours on either side.
  if (is_accumulator(node) && node.pre_hooks().size() == 1 && node.post_hooks().size() == 1)
    return false;
  return std::any_of(node.pre_hooks().begin(), node.pre_hooks().end(), is_users) ||
         std::any_of(node.post_hooks().begin(), node.post_hooks().end(), is_users);
}

}  // namespace

void History::note_reentry(const Node& suspended) {
  has_reentered = true;
  if (is_custom_function(suspended)) reentrant_functions.insert(suspended.name());
}

Forecast::Forecast(Forwards& log, const IdsByTensor& ids, History& history, bool trusts_hidden_uses)
    : history_(history), states_(history.is_unpredictable.size()) {
  history_.has_seen_graph = true;
  read_graph(log, ids);
  if (reentrant_nodes.empty()) return;
  attribute_hidden_uses(log);
  for (size_t id = 0; id < states_.size(); ++id) {
    if (!trusts_hidden_uses || history_.is_unpredictable[id])
      unpredictable_.push_back(static_cast<int>(id));
  }
  awaited_.insert(awaited_.end(), unpredictable_.begin(), unpredictable_.end());
  unfinished_reentrant_nodes_ = reentrant_nodes.size();
}

void Forecast::read_graph(Forwards& log, const IdsByTensor& ids) {
  const Forward* last_maker = nullptr;
  for_each_node([&](Node& node) {
    has_user_hook = has_user_hook || has_hook_of_user(node);
    if (is_accumulator(node)) {
      const auto found = ids.find(leaf_of(node));
      if (found == ids.end()) return;
      accumulators.emplace_back(&node, found->second);
      ++states_[found->second].outer_accumulations;
      awaited_.push_back(found->second);
      return;
    }
    Forward* maker = log.maker_of(node);
    if (maker && std::exchange(last_maker, maker) != maker) forwards.insert(maker);
    if (is_lookup(node)) lookups.push_back(&node);
    if (!is_custom_function(node)) return;
    const std::string name = node.name();
    has_new_function |= history_.known_functions.insert(name).second;
    if (history_.reentrant_functions.count(name)) reentrant_nodes.push_back(&node);
  });
}

// A use belongs to the newest node of the graph that is not newer than it, if that node is
// reentrant. Nested Functions take sequence numbers too, so the use's own number may name no node.
void Forecast::attribute_hidden_uses(const Forwards& log) {
  std::vector<std::pair<uint64_t, uint64_t>> creations;
  for_each_node([&](const Node& node) { creations.push_back(creation_order_of(&node)); });
  std::sort(creations.begin(), creations.end());
  std::map<std::pair<uint64_t, uint64_t>, size_t> reentrant_by_creation;
  for (size_t at = 0; at < reentrant_nodes.size(); ++at)
    reentrant_by_creation[creation_order_of(reentrant_nodes[at])] = at;

  used_by_.resize(reentrant_nodes.size());
  for (const HiddenUses& hidden : log.hidden_uses()) {
    if (!forwards.count(hidden.forward)) continue;
    for (const HiddenUses::Use& use : hidden.uses) {
      const auto newer = std::upper_bound(creations.begin(), creations.end(),
                                          std::pair(hidden.thread, use.newest_node));
      if (newer == creations.begin()) continue;
      const auto owner = reentrant_by_creation.find(*std::prev(newer));
      if (owner == reentrant_by_creation.end() || owner->first.first != hidden.thread ||
          !hidden.forward->covers(owner->first.second)) {
        continue;
      }
      used_by_[owner->second].push_back(use.id);
      ++states_[use.id].pending_uses;
      awaited_.push_back(use.id);
    }
  }
}

void Forecast::split(const TableUses& table) {
  --states_[table.id].outer_accumulations;
  awaited_.erase(std::find(awaited_.begin(), awaited_.end(), table.id));
  awaited_.insert(awaited_.end(), table.others.size(), table.id);
}

bool Forecast::note_accumulated(int id) {
  if (id >= static_cast<int>(states_.size())) return false;
  State& state = states_[id];
  if (current_task() == task) return state.outer_accumulations-- > 0;
  history_.is_unpredictable[id] =
      state.pending_uses == 0 || (state.has_inner_accumulation && history_.is_unpredictable[id]);
  state.has_inner_accumulation = true;
  return false;
}

std::vector<int> Forecast::finished(size_t reentrant) {
  std::vector<int> ids = std::move(used_by_[reentrant]);
  for (int id : ids) --states_[id].pending_uses;
  if (--unfinished_reentrant_nodes_ == 0)
    ids.insert(ids.end(), unpredictable_.begin(), unpredictable_.end());
  return ids;
}

}  // namespace flexreduce
