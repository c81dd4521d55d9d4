#include "gradients/dtensor.h"

#include <torch/csrc/autograd/python_variable.h>

#include "python/python_object.h"

namespace flexreduce {
namespace {

template <class... Arguments>
pybind11::object call_dtensors(const char* function, const Arguments&... arguments) {
  static const pybind11::handle module =
      pybind11::module_::import("flexreduce._torch.dtensors").release();
  return module.attr(function)(arguments...);
}

// The Python object that the function returns must be `owner`'s own, or one that `owner` keeps.
const at::Tensor& part_of(const at::Tensor& owner, const char* function,
                          const at::Tensor& argument) {
  const GilWithoutDynamo gil;
  const pybind11::object result = call_dtensors(function, argument);
  const at::Tensor& part = THPVariable_Unpack(result.ptr());
  return part.is_same(owner) ? owner : part;
}

}  // namespace

const at::Tensor& local_shard(const at::Tensor& tensor) {
  return is_subclass(tensor) ? part_of(tensor, "local_shard", tensor) : tensor;
}

const at::Tensor& local_gradient(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.mutable_grad();
  if (!is_subclass(parameter) || !gradient.defined()) return gradient;
  return part_of(gradient, "local_gradient", parameter);
}

at::Tensor gradient_with_shard(const at::Tensor& parameter, const at::Tensor& shard) {
  if (!is_subclass(parameter) || !shard.defined()) return shard;
  const GilWithoutDynamo gil;
  return call_dtensors("gradient_with_shard", parameter, shard).cast<at::Tensor>();
}

at::Tensor placed_like(const at::Tensor& parameter, const at::Tensor& gradient) {
  const GilWithoutDynamo gil;
  return call_dtensors("placed_like", parameter, gradient).cast<at::Tensor>();
}

std::string describe_shard(const at::Tensor& tensor) {
  const GilWithoutDynamo gil;
  return call_dtensors("describe_shard", tensor).cast<std::string>();
}

}  // namespace flexreduce
