#include "coordinator/model_collectives.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "coordinator/backward.h"

namespace flexreduce {
namespace {

const c10::IValue* find_argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                                 const char* name) {
  const std::optional<int> position = op.schema().argumentIndexWithName(name);
  return position ? &stack[stack.size() - op.schema().arguments().size() + *position] : nullptr;
}

std::atomic<bool> is_counting_reductions = false;

GroupPtr group_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return find_argument(op, stack, "process_group")->toCustomClass<c10d::ProcessGroup>();
}

void count_reduction(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  if (name.find("reduce") == name.npos && name.find("gather") == name.npos) return;
  int64_t elements = 0;
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) elements += argument.toTensor().numel();
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& element : argument.toListRef()) elements += element.toTensor().numel();
  }
  for (const auto& wrapper : Wrapper::all()) {
    if (wrapper->has_all_ranks_in(*group_of(op, stack)))
      wrapper->elements_reduced_by_user += elements;
  }
}

void around_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (Connection::is_used_by_this_thread()) return op.redispatchBoxed(keys & below, stack);
  if (is_counting_reductions) count_reduction(op, *stack);
  // A background thread, such as that of `async_save`, has no task.
  if (current_task() == kNoTask) return op.redispatchBoxed(keys & below, stack);
  const std::string& name = op.schema().name();
  const bool is_point_to_point = name == "c10d::send" || name.rfind("c10d::recv", 0) == 0;
  const c10::IValue* const is_async = find_argument(op, *stack, "async_op");
  const bool will_block = is_async && !is_async->toBool() && keys.has(c10::DispatchKey::CPU);

  const std::shared_ptr<Backward> backward = Backward::current();
  try {
    backward->before_communication({group_of(op, *stack), is_point_to_point});
    op.redispatchBoxed(keys & below, stack);
    if (!will_block) return;
    // The caller is about to wait, and would not notice that a peer's backward has raised.
    if (const auto work = stack->back().toCustomClass<c10d::Work>()) backward->wait_for(*work);
  } catch (...) {
    backward->note_error(std::current_exception());
    throw;
  }
}

}  // namespace

void count_user_reductions() { is_counting_reductions = true; }

// Every call passes through BackendSelect, and torch registers nothing there for these operators.
void watch_model_collectives() {
  static auto* const library = new torch::Library(
      torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "c10d" ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->schema().argumentIndexWithName("process_group")) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<around_collective>());
  }
}

}  // namespace flexreduce
