// The parts of torch's autograd engine that flexreduce uses, and where they differ by version.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <cstring>
#include <limits>
#include <memory>
#include <string_view>

namespace flexreduce {

using torch::autograd::Node;
using torch::autograd::variable_list;

// A shared_ptr up to torch 2.12, and an intrusive_ptr from 2.13.
using NodePtr = decltype(torch::autograd::impl::grad_accumulator(std::declval<at::Tensor>()));

constexpr int kNoTask = -1;

// A *task* is one call of backward or autograd.grad. Tasks nest when backward re-enters.
inline int current_task() { return torch::autograd::get_current_graph_task_id(); }

// Names our entry in the state that the engine copies between threads. Older torches have an enum
// for this, of which we take a value that they do not use.
template <class Key = c10::DebugInfoKind>
Key own_thread_state_key() {
  if constexpr (std::is_enum_v<Key>) {
    return static_cast<Key>(0xf1);
  } else {
    static constexpr std::string_view kName = "flexreduce";
    return Key(&kName);
  }
}

// The engine gives accumulators the last sequence number, so that they run first.
inline bool is_accumulator(const Node& node) {
  return node.sequence_nr() == std::numeric_limits<uint64_t>::max();
}

// The tensor that a node accumulates into, or null.
inline const c10::TensorImpl* leaf_of(const Node& node) {
  using torch::autograd::AccumulateGrad;
  if (!is_accumulator(node) || typeid(node) != typeid(AccumulateGrad)) return nullptr;
  return static_cast<const AccumulateGrad&>(node).variable.unsafeGetTensorImpl();
}

// The engine refuses a gradient whose shape is not the one that the accumulator was made with.
inline void expect_shape_of(const at::Tensor& parameter, Node& accumulator) {
  if (accumulator.input_metadata(0).shape_as_dim_vector() == parameter.sym_sizes()) return;
  accumulator.clear_input_metadata();
  accumulator.add_input_metadata(parameter);
}

// Whether the accumulator that is running has a hook, besides ours, that sees the new `.grad`.
inline bool has_hook_after_accumulating(const at::Tensor& parameter) {
  return torch::autograd::impl::post_acc_grad_hooks(parameter) ||
         torch::autograd::get_current_node()->post_hooks().size() > 1;
}

// Cheaper than `name`, which builds a string and may take the GIL.
inline bool is_custom_function(const Node& node) {
  thread_local ska::flat_hash_map<const char*, bool> answers;
  const char* type = typeid(node).name();
  const auto known = answers.find(type);
  if (known != answers.end()) return known->second;
  return answers[type] = std::strstr(type, "PyNode") || std::strstr(type, "CppNode");
}

// If so, one more post hook could move the list under the engine's loop.
inline bool may_be_running_post_hooks(const Node& node) {
  return &node == torch::autograd::get_current_node().get() && !node.post_hooks().empty();
}

template <class Base>
struct EagerHook : Base {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        false,
        "FlexDDP does not support compiled autograd, which would bypass its "
        "reducer: turn torch._dynamo.config.compiled_autograd off");
  }
};

// `call` gets the gradients that the node is about to take, and may change them.
template <class Call>
const void* add_pre_hook(Node& node, Call call) {
  struct Hook final : EagerHook<torch::autograd::FunctionPreHook> {
    explicit Hook(Call call) : call(std::move(call)) {}
    variable_list operator()(const variable_list& gradients) override {
      variable_list passed_on = gradients;
      call(passed_on);
      return passed_on;
    }
    Call call;
  };
  node.add_pre_hook(std::make_unique<Hook>(std::move(call)));
  return node.pre_hooks().back().get();
}

// `call` gets the gradients that the node took, and may change those that it gives.
template <class Call>
const void* add_post_hook(Node& node, Call call) {
  struct Hook final : EagerHook<torch::autograd::FunctionPostHook> {
    explicit Hook(Call call) : call(std::move(call)) {}
    variable_list operator()(const variable_list& given, const variable_list& taken) override {
      variable_list passed_on = given;
      call(taken, passed_on);
      return passed_on;
    }
    Call call;
  };
  node.add_post_hook(std::make_unique<Hook>(std::move(call)));
  return node.post_hooks().back().get();
}

// Keeps an accumulator alive, since its tensor holds it only weakly, and takes our hooks off it in
// the end. A hook holds its observer weakly, so one that has to stay does nothing.
class HookedNode {
 public:
  HookedNode(NodePtr node, const void* pre_hook, const void* post_hook)
      : node_(std::move(node)), pre_hook_(pre_hook), post_hook_(post_hook) {}
  HookedNode(const HookedNode&) = delete;

  ~HookedNode() {
    if (current_task() != kNoTask) return;  // The engine may be looping over these very hooks.
    erase(node_->pre_hooks(), pre_hook_);
    erase(node_->post_hooks(), post_hook_);
  }

  const Node* get() const { return node_.get(); }

  // Post hooks run in order, and one that follows ours would find `.grad` already on its way.
  void move_post_hook_last() {
    auto& hooks = node_->post_hooks();
    if (hooks.back().get() == post_hook_ || current_task() != kNoTask) return;
    std::stable_partition(hooks.begin(), hooks.end(),
                          [this](const auto& hook) { return hook.get() != post_hook_; });
  }

 private:
  template <class Hooks>
  static void erase(Hooks& hooks, const void* hook) {
    const auto is_ours = [hook](const auto& other) { return other.get() == hook; };
    hooks.erase(std::remove_if(hooks.begin(), hooks.end(), is_ours), hooks.end());
  }

  const NodePtr node_;
  const void* const pre_hook_;
  const void* const post_hook_;
};

// Visits the nodes that the current task runs. The engine has already found them, from the real
// loss, though it leaves the root out.
template <class Visit>
void for_each_node(Visit&& visit) {
  const auto& selection = *torch::autograd::get_current_graph_task_exec_info();
  const auto& nodes = *torch::autograd::get_current_graph_task_nodes_in_graph();
  const std::vector<Node*> listed(nodes.begin(), nodes.end());
  for (size_t at = 0; at < listed.size(); ++at) {
    constexpr size_t kAhead = 8;
    if (at + kAhead < listed.size()) __builtin_prefetch(listed[at + kAhead]);
    Node* const node = listed[at];
    const auto selected = selection.empty() ? selection.end() : selection.find(node);
    if (selection.empty() || (selected != selection.end() && selected->second.needed_))
      visit(*node);
  }
  const NodePtr current = torch::autograd::get_current_node();
  if (current && !nodes.count(current.get())) visit(*current);
}

// Whether the node is that of a common layer, applied to a batch.
inline bool is_layer_on_data(const Node& node) {
  if (is_accumulator(node) || is_custom_function(node)) return false;
  const std::string name = node.name();
  return name == "AddmmBackward0" || name == "ConvolutionBackward0" ||
         name == "EmbeddingBackward0" || (name == "MmBackward0" && !node.next_edge(0).is_valid());
}

}  // namespace flexreduce
