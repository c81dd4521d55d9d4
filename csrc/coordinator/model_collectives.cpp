#include "coordinator/model_collectives.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "coordinator/backward.h"

namespace flexreduce {
namespace {

std::atomic<int64_t> reduced_elements = 0;

const c10::IValue* find_argument(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                                 const char* name) {
  const std::optional<int> position = op.schema().argumentIndexWithName(name);
  return position ? &stack[stack.size() - op.schema().arguments().size() + *position] : nullptr;
}

Communication describe_call(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                            const GroupPtr& group) {
  const std::string& name = op.schema().name();
  const bool sends = name == "c10d::send";
  if (!sends && name.rfind("c10d::recv", 0) != 0) return {group, Communication::kCollective, {}};
  const c10::IValue* const peer = find_argument(op, stack, sends ? "dst" : "src");
  return {group, sends ? Communication::kSend : Communication::kReceive,
          peer ? std::optional<int>(peer->toInt()) : std::nullopt};
}

// Lets each wrapper's group tell later who has not come this far.
void advance_positions(const c10d::ProcessGroup& group) {
  std::set<Connection*> connections;
  const Wrappers wrappers = all_wrappers();
  for (const auto& wrapper : wrappers) {
    if (wrapper->reducer.number_in_group() > 0 && wrapper->has_all_ranks_in(group)) {
      connections.insert(wrapper->connection.get());
    }
  }
  for (Connection* connection : connections) connection->note_user_collective();
}

void count_elements(const c10::IValue& argument) {
  if (argument.isTensorList()) {
    for (const c10::IValue& each : argument.toListRef()) count_elements(each);
  } else if (argument.isTensor() && argument.toTensor().scalar_type() != at::kByte) {
    // Bytes are what `all_gather_object` sends, which usually holds metrics.
    reduced_elements += argument.toTensor().numel();
  }
}

// A backend tells the allocator of its stream by the address of a tensor's storage, and torch's
// cudaMallocAsync allocator raises unless it has handed out that very address.
void replace_leases(c10::IValue& argument) {
  if (argument.isList()) {
    const c10::List<c10::IValue> list = argument.toList();
    for (size_t at = 0; at < list.size(); ++at) {
      c10::IValue element = list.get(at);
      replace_leases(element);
      list.set(at, std::move(element));
    }
  } else if (argument.isTensor() && argument.toTensor().is_cuda()) {
    const BucketStorage* const lender = BucketStorage::lender_of(argument.toTensor());
    if (lender) argument = lender->as_part_of_buffer(argument.toTensor());
  }
}

// Gloo makes the host wait, even for tensors on a GPU.
bool is_queued_on_device(c10d::ProcessGroup& group, c10::DispatchKeySet keys) {
  for (const c10::Device device : group.getDeviceTypes()) {
    if (!device.is_cpu() && keys.has(c10::computeDispatchKey({}, at::kStrided, device))) {
      return !is_gloo(group, device.type());
    }
  }
  return false;
}

void around_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const GroupPtr group =
      find_argument(op, *stack, "process_group")->toCustomClass<c10d::ProcessGroup>();
  const c10::IValue* const is_async = find_argument(op, *stack, "async_op");
  const bool is_synchronous = is_async && !is_async->toBool();
  const bool is_wrappers_own = Connection::is_used_by_this_thread();
  const bool is_on_device = is_queued_on_device(*group, keys);
  const auto redispatch_in_flight = [&] {
    CollectivesInFlight::Launch launch(group, is_on_device);
    op.redispatchBoxed(keys & below, stack);
    if (is_synchronous) return launch.ends_with_current_stream();
    if (!is_on_device || !stack->back().isCustomClass()) return;
    const auto work = stack->back().toCustomClass<c10d::Work>();
    is_wrappers_own ? launch.ends_with(work) : launch.ends_with_callers_work(work);
  };
  if (is_wrappers_own) return redispatch_in_flight();
  std::for_each(stack->end() - op.schema().arguments().size(), stack->end(), replace_leases);

  const std::string& name = op.schema().name();
  const bool will_block = is_synchronous && !is_on_device && !keys.has(c10::DispatchKey::Meta);
  const bool is_in_backward = current_task() != kNoTask;
  const Communication communication = describe_call(op, *stack, group);
  // A background thread, such as that of `async_save`, is neither of these.
  const bool is_part_of_step = is_in_backward || StepTimer::is_training_thread();

  ShardedModels* const sharded = ShardedModels::instance;
  const bool concerns_sharded = sharded && (is_in_backward || ShardedModels::run_on_this_thread);
  const ShardedModels::Waiter waiter =
      concerns_sharded ? sharded->before_collective(group, name) : nullptr;
  const bool is_sharded_models_own = waiter != nullptr;
  // `wait` blocks until the work has completed, in a way that notices lost and failed ranks.
  const auto issue = [&](c10::function_ref<void(c10d::Work&)> wait) {
    if (is_part_of_step && communication.kind == Communication::kCollective)
      advance_positions(*group);
    // NCCL puts a collective that is not asynchronous on the caller's stream, and needs no wait.
    std::optional<StepTimer::Blocked> blocked;
    if (is_part_of_step && is_synchronous) blocked.emplace();
    is_part_of_step ? redispatch_in_flight() : op.redispatchBoxed(keys & below, stack);
    const auto work = will_block ? stack->back().toCustomClass<c10d::Work>() : nullptr;
    if (!work) return;
    if (waiter) waiter(*work);
    wait(*work);
    // The caller is about to wait anyway, but only a wait here is timed.
    if (blocked) work->wait();
  };
  const auto no_wait = [](c10d::Work&) {};
  if (!is_in_backward) {
    if (!is_sharded_models_own && communication.kind == Communication::kCollective) {
      std::for_each(stack->end() - op.schema().arguments().size(), stack->end(), count_elements);
    }
    return issue(no_wait);
  }

  const std::shared_ptr<Backward> backward = Backward::current();
  // A rank may also serve its shards outside any backward, so the ranks could not count these
  // alike.
  if (is_sharded_models_own && !backward->may_have_started_rounds()) return issue(no_wait);
  try {
    backward->before_communication(communication);
    // The caller would not notice that a peer's backward has raised.
    issue([&](c10d::Work& work) { backward->wait_for(work); });
  } catch (...) {
    backward->note_error(std::current_exception());
    throw;
  }
}

}  // namespace

int64_t elements_reduced_by_user() { return reduced_elements; }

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
