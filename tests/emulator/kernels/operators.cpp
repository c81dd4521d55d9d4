// Replaces ATen's CUDA kernels in the dispatcher. Allocation, views and plain copies stay torch's
// own.
#include <ATen/Context.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "kernels/operator_call.h"

namespace emulator {
namespace {

// These launch no kernel.
const std::set<std::string> kLeftAlone = {"empty",
                                          "empty_strided",
                                          "resize_",
                                          "set_",
                                          "is_set_to",
                                          "record_stream",
                                          "is_pinned",
                                          "_pin_memory",
                                          "_local_scalar_dense",
                                          "_efficientzerotensor",
                                          "_fused_sdp_choice",
                                          "_use_cudnn_ctc_loss",
                                          "_use_cudnn_rnn_flatten_weight"};
// Most operators on sparse tensors only call dense ones. These have kernels of their own.
const std::set<std::string> kSparseKernels = {"_coalesce", "add",          "add_",       "mul",
                                              "mul_",      "index_select", "sparse_mask"};

void run_on_cpu(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto guard = hide_calls();
  OperatorCall call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  for (c10::IValue& result : call.run()) stack->push_back(std::move(result));
}

bool is_one_memcpy(const at::Tensor& to, const at::Tensor& from) {
  const bool have_one_layout =
      (to.is_contiguous() && from.is_contiguous()) ||
      (to.strides() == from.strides() && to.is_non_overlapping_and_dense());
  return have_one_layout && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
         to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
}

// Any other copy between devices is made of a kernel on each and a plain copy between them.
void copy(const c10::OperatorHandle& op, c10::Stack* stack) {
  at::Tensor to = stack->end()[-3].toTensor();
  const at::Tensor from = stack->end()[-2].toTensor();
  const bool non_blocking = stack->back().toBool();
  if (to.is_meta() || from.is_meta() || from._is_zerotensor() || is_one_memcpy(to, from)) {
    at::native::copy_(to, from, non_blocking);
  } else if (to.device() == from.device()) {
    return run_on_cpu(op, stack);
  } else {
    const at::Tensor plain = at::empty(to.sizes(), to.options().device(from.device())).copy_(from);
    to.copy_(plain.to(to.device(), /*non_blocking=*/non_blocking && to.is_cuda()));
  }
  torch::jit::drop(*stack, 3);
  stack->push_back(to);
}

bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* aliasing =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return aliasing && !aliasing->isWrite();
}

void replace_kernels() {
  // The dispatcher warns of each kernel that is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  const auto replace = [&](const c10::OperatorHandle& op, c10::DispatchKey key,
                           torch::CppFunction kernel) {
    if (!op.hasKernelForDispatchKey(key)) return;
    library.impl(toString(op.operator_name()).c_str(), torch::dispatch(key, std::move(kernel)));
  };
  for (const c10::OperatorName& full_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full_name);
    if (!op || !full_name.name.starts_with("aten::") || is_view(op->schema())) continue;
    const std::string name = full_name.name.substr(std::strlen("aten::"));
    const auto on_cpu = [] { return torch::CppFunction::makeFromBoxedFunction<run_on_cpu>(); };
    if (!kLeftAlone.contains(name)) replace(*op, c10::DispatchKey::CUDA, on_cpu());
    if (kSparseKernels.contains(name)) replace(*op, c10::DispatchKey::SparseCUDA, on_cpu());
  }
  library.impl("copy_", torch::dispatch(c10::DispatchKey::CUDA,
                                        torch::CppFunction::makeFromBoxedFunction<copy>()));
}

// These have no kernel for the CPU, so torch is told to use its general ones.
void turn_off_fused_libraries() {
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  context.setSDPUseCuDNN(false);
}

[[maybe_unused]] const bool is_installed = [] {
  replace_kernels();
  turn_off_fused_libraries();
  return true;
}();

}  // namespace
}  // namespace emulator
