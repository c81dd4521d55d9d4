#include "coordinator/unaveraged.h"

#include "coordinator/wrapper.h"

namespace flexreduce {
namespace {

std::atomic<bool> is_counting = false;
std::atomic<int64_t> reduced_elements = 0;

// A few of these, evenly spread, so that Python's work does not grow with the model.
template <class Element>
std::vector<Element> sample_of(const std::vector<Element>& parameters) {
  constexpr size_t kSampleSize = 8;
  const size_t count = std::min(kSampleSize, parameters.size());
  std::vector<Element> sample;
  for (size_t at = 0; at < count; ++at) {
    sample.push_back(parameters[at * parameters.size() / count]);
  }
  return sample;
}

// Another wrapper may average a parameter that it shares with this one.
std::vector<at::Tensor> without_shared(Wrapper& wrapper, const std::vector<int>& ids) {
  std::vector<at::Tensor> parameters;
  if (wrapper.connection->ranks.size() == 1) return parameters;
  const Wrappers wrappers = all_wrappers();
  for (int id : std::set(ids.begin(), ids.end())) {
    const at::Tensor& parameter = wrapper.reducer.registry().all()[id].tensor;
    const auto is_other_owner = [&](const auto& other) {
      return other.get() != &wrapper && other->tracks(parameter);
    };
    if (std::none_of(wrappers.begin(), wrappers.end(), is_other_owner)) {
      parameters.push_back(parameter);
    }
  }
  return parameters;
}

}  // namespace

void report_local_backward(Wrapper& wrapper, const std::vector<int>& ids) {
  const std::vector<at::Tensor> parameters = without_shared(wrapper, ids);
  if (!parameters.empty()) wrapper.callbacks->note_local_backward(sample_of(parameters));
}

void report_no_sync_backward(Wrapper& wrapper, const std::vector<int>& ids) {
  const std::vector<at::Tensor> sample = without_shared(wrapper, sample_of(ids));
  if (!sample.empty()) wrapper.callbacks->note_no_sync_backward(sample);
}

void report_autograd_grad(Wrapper& wrapper, const std::vector<at::Tensor>& inputs) {
  if (current_task() != kNoTask || !wrapper.is_sync_enabled()) return;
  if (wrapper.connection->ranks.size() == 1) return;
  std::vector<at::Tensor> parameters;
  std::copy_if(inputs.begin(), inputs.end(), std::back_inserter(parameters),
               [&](const at::Tensor& input) { return wrapper.tracks(input); });
  if (!parameters.empty()) wrapper.callbacks->note_autograd_grad(sample_of(parameters));
}

int64_t elements_reduced_by_user() {
  is_counting = true;
  return reduced_elements;
}

void count_user_collective(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  if (!is_counting) return;
  const auto is_named = [&](const char* part) {
    return op.schema().name().find(part) != std::string::npos;
  };
  if (!is_named("reduce") && !is_named("gather") && !is_named("alltoall") &&
      !is_named("broadcast")) {
    return;
  }
  // Bytes are what `all_gather_object` sends, which usually holds metrics.
  const auto count = [](const at::Tensor& tensor) {
    if (tensor.scalar_type() != at::kByte) reduced_elements += tensor.numel();
  };
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) count(argument.toTensor());
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& each : argument.toListRef()) count(each.toTensor());
  }
}

}  // namespace flexreduce
