#include "python/run_backward.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>

#include "autograd/constant_loss.h"
#include "coordinator/backward.h"
#include "host/interrupt.h"
#include "python/python_sharded.h"

namespace flexreduce {
namespace {

namespace py = pybind11;

constexpr size_t kInputsPosition = 4;  // Among the engine's arguments.

template <class Step>
auto without_gil(Step step) {
  const py::gil_scoped_release released;
  return step();
}

// The tensors that a call of autograd.grad asks about. A call of backward gives none.
std::vector<at::Tensor> inputs_of_autograd_grad(const py::args& arguments,
                                                const py::kwargs& keywords) {
  std::vector<at::Tensor> tensors;
  if (arguments.size() <= kInputsPosition || !keywords.contains("accumulate_grad") ||
      keywords["accumulate_grad"].cast<bool>()) {
    return tensors;
  }
  for (const py::handle input : arguments[kInputsPosition]) {
    auto tensor = py::reinterpret_borrow<py::object>(input);
    if (!THPVariable_Check(tensor.ptr())) {  // It is a GradientEdge.
      tensor = py::getattr(py::getattr(input, "node", py::none()), "variable", py::none());
    }
    if (THPVariable_Check(tensor.ptr())) tensors.push_back(THPVariable_Unpack(tensor.ptr()));
  }
  return tensors;
}

// That of a plain call of `backward` on one tensor. It is undefined for any other call.
at::Tensor loss_of(const py::args& arguments, const py::kwargs& keywords) {
  const bool is_plain = current_task() == kNoTask && arguments.size() > kInputsPosition &&
                        keywords.contains("accumulate_grad") &&
                        keywords["accumulate_grad"].cast<bool>() &&
                        py::len(arguments[kInputsPosition]) == 0 && py::len(arguments[0]) == 1;
  const py::object root = is_plain ? py::object(arguments[0][py::int_(0)]) : py::none();
  return THPVariable_Check(root.ptr()) ? THPVariable_Unpack(root.ptr()) : at::Tensor();
}

bool is_backward_awaited() {
  auto* const models = static_cast<PythonShardedModels*>(ShardedModels::instance.load());
  if (models && models->call<bool>("await_backward")) return true;
  return without_gil([] {
    const Wrappers wrappers = all_wrappers();
    return std::any_of(wrappers.begin(), wrappers.end(), [](const auto& wrapper) {
      const std::lock_guard lock(wrapper->connection->mutex);
      return wrapper->awaits_backward();
    });
  });
}

// The engine refuses a loss that needs no gradient, as on a rank that has used nothing trainable.
py::args with_fresh_zero_as_loss(const py::args& arguments) {
  py::list replaced(arguments);
  replaced[0] = py::make_tuple(at::zeros({}).requires_grad_());
  replaced[1] = py::make_tuple(at::ones({}));
  return py::args(py::tuple(replaced));
}

bool is_parameter(const at::Tensor& leaf) {
  return py::isinstance(py::cast(leaf), py::module_::import("torch.nn").attr("Parameter"));
}

// Lets the sharded models read the graph of a call before the engine runs it.
void show_to_sharded_models(Backward::Call& call, const py::args& arguments,
                            const py::kwargs& keywords, bool is_constant) {
  auto* const models = static_cast<PythonShardedModels*>(ShardedModels::instance.load());
  std::shared_ptr<ShardedBackward>& sharded = call.backward().sharded;
  if (models && call.is_outermost()) {
    sharded = std::make_shared<PythonShardedBackward>(models->call<py::object>("new_backward"));
  }
  if (!sharded) return;
  const GilWithoutDynamo gil;
  const py::object backward = PythonShardedBackward::object_of(sharded);
  backward.attr("begin_call")(*arguments, **keywords);
  if (is_constant) backward.attr("stand_in_for_awaited_backwards")();
}

py::object call_engine(const py::object& run_backward, const py::args& arguments,
                       const py::kwargs& keywords) {
  const at::Tensor loss = loss_of(arguments, keywords);
  if (loss.defined() && !loss.requires_grad() && is_backward_awaited()) {
    return call_engine(run_backward, with_fresh_zero_as_loss(arguments), keywords);
  }
  const bool is_constant = loss.defined() && is_fresh_zero(loss, is_parameter);
  std::optional<Backward::Call> call;
  const std::vector<at::Tensor> differentiated = inputs_of_autograd_grad(arguments, keywords);
  // The wrappers' timers also see a call of backward that has no round.
  const auto enter = [is_timed = differentiated.empty() && current_task() == kNoTask](auto phase) {
    for (const auto& wrapper : is_timed ? all_wrappers() : Wrappers()) wrapper->timer.enter(phase);
  };
  enter(StepPhase::kBackward);
  const auto leave = c10::make_scope_exit([&] { enter(StepPhase::kBeforeForward); });
  without_gil([&] {
    for (const auto& wrapper : all_wrappers()) {
      // autograd.grad adds to no gradient, and may be called while parameters are swapped.
      if (differentiated.empty()) {
        wrapper->confirm_parameters();
      } else if (current_task() == kNoTask && wrapper->is_sync_enabled()) {
        std::vector<at::Tensor> own;
        std::copy_if(differentiated.begin(), differentiated.end(), std::back_inserter(own),
                     [&](const at::Tensor& input) { return wrapper->tracks(input); });
        wrapper->report_local_gradients("grad", own);
      }
    }
    call.emplace();
  });
  py::object result;
  try {
    show_to_sharded_models(*call, arguments, keywords, is_constant);
    result = run_backward(*arguments, **keywords);
  } catch (py::error_already_set& error) {
    const auto [fault, abort] = without_gil([&] { return call->raised(); });
    // Python's handler turns the signal that ended a wait into the one KeyboardInterrupt.
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    // A hook of the user's may have caught our error, and the backward failed for another reason.
    if (fault && py::str(error.value()).contains(fault->what())) throw *fault;
    if (!abort || !error.matches(PyExc_Exception)) throw;
    error.restore();  // It becomes the `__cause__`.
    std::rethrow_exception(abort);
  }
  without_gil([&] {
    if (is_constant) call->stand_in_for_awaited_backwards();
    call->returned();
  });
  return result;
}

}  // namespace

py::object wrap_run_backward(py::object run_backward, unsigned long main_thread) {
  // Unlike `signal`, this module does not spend microseconds on looking for an enum's member.
  const py::module_ signals = py::module_::import("_signal");
  const auto ctrl_c_raises = [get_handler = py::object(signals.attr("getsignal")),
                              raising = py::object(signals.attr("default_int_handler"))] {
    return get_handler(SIGINT).is(raising);
  };

  return py::cpp_function([=](const py::args& arguments, const py::kwargs& keywords) {
    // A handler of the user's own may mean to finish the step, so it is left to run after backward.
    std::optional<InterruptWatch> watch;
    if (current_task() == kNoTask && PyThread_get_thread_ident() == main_thread &&
        ctrl_c_raises()) {
      watch.emplace();
    }
    return call_engine(run_backward, arguments, keywords);
  });
}

}  // namespace flexreduce
