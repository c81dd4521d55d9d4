#include <torch/csrc/distributed/c10d/python_comm_hook.h>
#include <torch/csrc/utils/pybind.h>

#include "kernels/pack.h"
#include "python/fingerprint.h"
#include "python/kernel_bindings.h"
#include "python/owner.h"
#include "python/run_backward.h"
#include "reducer.h"

namespace py = pybind11;

namespace flexreduce {
namespace {

// An autograd thread may hold the mutex and need the GIL, so the GIL is let go first.
struct Exclusive {
  explicit Exclusive(const Reducer& reducer) : lock(reducer.mutex) {}

  const py::gil_scoped_release without_gil;
  const std::lock_guard<std::recursive_mutex> lock;
};

template <class Class, class Result, class... Arguments>
auto locked(Result (Class::*method)(Arguments...)) {
  return [method](Reducer& reducer, Arguments... arguments) {
    const Exclusive exclusive(reducer);
    return (reducer.*method)(arguments...);
  };
}

std::shared_ptr<Reducer> make_reducer(const NamedTensors& parameters,
                                      const std::vector<int>& slotted, GroupPtr group,
                                      c10::Device home, std::vector<int> global_ranks,
                                      std::vector<int64_t> bucket_bytes,
                                      std::optional<c10::ScalarType> reduce_dtype,
                                      bool keeps_gradients_apart, bool lazy_bucket_allocation,
                                      int64_t unused_rounds, py::object owner) {
  Ranks ranks{group->getRank(), std::move(global_ranks)};
  Options options{std::move(bucket_bytes), reduce_dtype, keeps_gradients_apart,
                  lazy_bucket_allocation, unused_rounds};
  return std::make_shared<Reducer>(parameters, slotted, std::move(group), home, std::move(ranks),
                                   std::move(options),
                                   std::make_unique<PythonOwner>(std::move(owner)));
}

auto as_tuple(const RoundStats& stats) {
  return std::tuple(stats.bytes_sent, stats.bytes_skipped, stats.bytes_repaired,
                    stats.buckets_launched, stats.buckets_launched_early, stats.late_gradients,
                    stats.host_messages, stats.wait_seconds);
}

auto stats_of(Reducer& reducer) {
  const Exclusive exclusive(reducer);
  const Ledger& ledger = reducer.ledger();
  return std::tuple(ledger.rounds, as_tuple(ledger.last), as_tuple(ledger.total),
                    reducer.transport(), reducer.overlap_off());
}

auto usage_of(Reducer& reducer) {
  const Exclusive exclusive(reducer);
  std::vector<std::tuple<std::string, bool, std::vector<int64_t>>> rows;
  for (const Usage& usage : reducer.ledger().usage) {
    const Parameter& parameter = reducer.registry()[static_cast<int>(rows.size())];
    rows.emplace_back(parameter.name, parameter.tensor.requires_grad(),
                      std::vector{usage.used_here, usage.used_anywhere, usage.marks, usage.late,
                                  usage.bytes_sent, usage.bytes_skipped});
  }
  return rows;
}

auto signatures_of(Reducer& reducer) {
  const Exclusive exclusive(reducer);
  Registry& registry = reducer.registry();
  std::vector<std::string> signatures;
  for (int index = 0; index < registry.size(); ++index) {
    signatures.push_back(registry.describe(registry[index].signature));
  }
  return signatures;
}

void use_comm_hook(Reducer& reducer, py::object state, py::object hook) {
  auto wrapped = std::make_unique<c10d::PythonCommHook>(std::move(state), std::move(hook));
  const Exclusive exclusive(reducer);
  reducer.use_comm_hook(std::move(wrapped));
}

}  // namespace
}  // namespace flexreduce

PYBIND11_MODULE(_C, module) {
  using namespace flexreduce;
  py::class_<Reducer, std::shared_ptr<Reducer>>(module, "Reducer")
      .def(py::init(&make_reducer))
      .def("connect_sockets", locked(&Reducer::connect_sockets))
      .def("connect_through_group", locked(&Reducer::connect_through_group))
      .def("note_one_host", locked(&Reducer::note_one_host))
      .def("use_shared_memory", locked(&Reducer::use_shared_memory))
      .def("use_process_group", locked(&Reducer::use_process_group))
      .def("use_comm_hook", &use_comm_hook)
      .def("watch_groups", locked(&Reducer::watch_groups))
      .def("promise_equal_graphs", locked(&Reducer::promise_equal_graphs))
      .def("set_divisor", locked(&Reducer::set_divisor))
      .def("set_sync_enabled", locked(&Reducer::set_sync_enabled))
      .def("update_parameters", locked(&Reducer::update_parameters))
      .def("finish_failed_round", locked(&Reducer::finish_failed_round))
      .def("begin_forward", locked(&Reducer::begin_forward))
      .def("end_forward", locked(&Reducer::end_forward))
      .def("prepare_for_backward", locked(&Reducer::prepare_for_backward))
      .def("finalize_backward", locked(&Reducer::finalize_backward))
      .def("forget_closed_round", locked(&Reducer::forget_closed_round))
      .def("arm", locked(&Reducer::arm))
      .def("run_round", locked(&Reducer::run_round))
      .def("take_buffer_turn", locked(&Reducer::take_buffer_turn))
      .def("note_last_forward", locked(&Reducer::note_last_forward))
      .def("notice_next_close", locked(&Reducer::notice_next_close))
      .def("wait_before_buffer_broadcast", locked(&Reducer::wait_before_buffer_broadcast))
      .def("exchange_least", locked(&Reducer::exchange_least))
      .def("break_down", locked<Reducer, void, const std::string&>(&Reducer::break_down))
      .def("detach", locked(&Reducer::detach))
      .def("stats", &stats_of)
      .def("usage", &usage_of)
      .def("signatures", &signatures_of);
  module.def("fingerprint", &fingerprint);
  module.def("pack_kernels", &pack_kernels);
  module.def("wrap_run_backward", &wrap_run_backward);
  bind_kernels(module);
}
