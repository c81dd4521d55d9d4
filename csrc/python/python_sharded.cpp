#include "python/python_sharded.h"

#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "autograd/module_calls.h"
#include "coordinator/backward.h"

namespace flexreduce {
namespace {

namespace py = pybind11;

void bind_channel_client(py::module_& module) {
  py::class_<ChannelClient, std::shared_ptr<ChannelClient>>(module, "ChannelClient")
      .def(py::init<std::shared_ptr<Connection>, GroupPtr, c10::Device, py::object>())
      .def("begin_tracking", &ChannelClient::begin_tracking)
      .def("end_tracking", &ChannelClient::end_tracking, WithoutGil())
      .def("check_not_aborted", &ChannelClient::check_not_aborted, WithoutGil())
      .def("exchange_lines", &ChannelClient::exchange_lines, WithoutGil())
      .def("give_up", &ChannelClient::give_up, WithoutGil());
}

// A root of a backward is a tensor or a GradientEdge. The engine refuses anything else.
NodePtr node_of(py::handle root) {
  if (THPVariable_Check(root.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(root.ptr());
    return tensor.requires_grad() ? torch::autograd::impl::gradient_edge(tensor).function : nullptr;
  }
  const py::object node = py::getattr(root, "node", py::none());
  if (torch::autograd::THPCppFunction_Check(node.ptr())) {
    return reinterpret_cast<torch::autograd::THPCppFunction*>(node.ptr())->cdata;
  }
  if (!THPFunction_Check(node.ptr())) return nullptr;
  return NodePtr(reinterpret_cast<THPFunction*>(node.ptr())->cdata);
}

auto calls_in_graph(const py::tuple& roots, bool lists_all_nodes) {
  RECORD_USER_SCOPE("flexreduce::open");
  std::vector<NodePtr> nodes;
  for (const py::handle root : roots) {
    if (NodePtr node = node_of(root)) nodes.push_back(std::move(node));
  }
  const CallsInGraph found = find_calls(nodes, lists_all_nodes);
  py::list entries;
  for (const auto& [node, call] : found.entries) {
    const auto object =
        py::reinterpret_steal<py::object>(torch::autograd::functionToPyObject(node));
    entries.append(py::make_tuple(object, call));
  }
  return std::pair(entries, found.leaves);
}

}  // namespace

void bind_sharded(py::module_& module) {
  bind_channel_client(module);
  py::class_<ModuleCall, std::shared_ptr<ModuleCall>>(module, "ModuleCall")
      .def(py::init<int64_t, std::shared_ptr<ModuleCall>>())
      .def_readonly("module", &ModuleCall::module)
      .def_readonly("caller", &ModuleCall::caller);
  module.def("set_running_call", &set_running_call);
  module.def("calls_in_graph", &calls_in_graph);
  module.def("set_sharded_models", [](py::object models) {
    ShardedModels::instance = new PythonShardedModels(std::move(models));
  });
  module.def("note_sharded_forward_on_this_thread",
             [] { ShardedModels::run_on_this_thread = true; });
  module.def("current_sharded_backward",
             [] { return PythonShardedBackward::object_of(Backward::current()->sharded); });
  module.def("on_sharded_hook", [] { Backward::current()->on_sharded_hook(); }, WithoutGil());
}

}  // namespace flexreduce
