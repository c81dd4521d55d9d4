#include <torch/csrc/distributed/c10d/python_comm_hook.h>
#include <torch/csrc/utils/pybind.h>

#include "coordinator/model_collectives.h"
#include "coordinator/turns.h"
#include "kernels/pack.h"
#include "python/fingerprint.h"
#include "python/python_callbacks.h"
#include "python/python_sharded.h"
#include "python/run_backward.h"

namespace py = pybind11;

namespace flexreduce {
namespace {

// An autograd thread may hold the mutex and need the GIL, so the GIL is let go first.
struct Exclusive {
  explicit Exclusive(Connection& connection) : lock(connection.mutex) {}
  explicit Exclusive(const Wrapper& wrapper) : Exclusive(*wrapper.connection) {}

  const py::gil_scoped_release without_gil;
  const std::lock_guard<std::recursive_mutex> lock;
};

// Python sees the methods of a wrapper and of its reducer on one object.
template <class Class, class Result, class... Arguments>
auto locked(Result (Class::*method)(Arguments...)) {
  using Self = std::conditional_t<std::is_same_v<Class, Connection>, Connection, Wrapper>;
  return [method](Self& self, Arguments... arguments) {
    const Exclusive exclusive(self);
    if constexpr (std::is_same_v<Class, Reducer>) {
      return (self.reducer.*method)(arguments...);
    } else {
      return (self.*method)(arguments...);
    }
  };
}

template <class Result, class... Arguments>
auto locked(Result (*step)(const std::shared_ptr<Wrapper>&, Arguments...)) {
  return [step](const std::shared_ptr<Wrapper>& wrapper, Arguments... arguments) {
    const Exclusive exclusive(*wrapper);
    return step(wrapper, arguments...);
  };
}

std::shared_ptr<Wrapper> make_wrapper(NamedTensors parameters, std::vector<int> slotted,
                                      GroupPtr group, ExpertSetup experts, c10::Device comm_device,
                                      int world_size, int constructor_call, Options options,
                                      std::shared_ptr<Connection> connection,
                                      py::object callbacks) {
  const auto wrapper = std::make_shared<Wrapper>(
      parameters, slotted, group, experts, comm_device, world_size, constructor_call, options,
      connection, std::make_unique<PythonCallbacks>(std::move(callbacks)));
  wrapper->track_parameters();
  add_to_wrapper_list(wrapper);
  return wrapper;
}

auto as_tuple(const RoundStats& stats) {
  return std::tuple(stats.bytes_sent, stats.bytes_skipped, stats.bytes_repaired,
                    stats.buckets_launched, stats.buckets_launched_early, stats.late_gradients,
                    stats.host_messages, stats.wait_seconds);
}

auto stats_of(Wrapper& wrapper) {
  const Exclusive exclusive(wrapper);
  const Reducer& reducer = wrapper.reducer;
  const Ledger& ledger = reducer.ledger();
  return std::tuple(ledger.rounds, as_tuple(ledger.last), as_tuple(ledger.total),
                    reducer.transport().name(), describe(reducer.last_hold_reason()));
}

auto usage_of(Wrapper& wrapper) {
  const Exclusive exclusive(wrapper);
  std::vector<std::tuple<std::string, bool, std::vector<int64_t>>> rows;
  for (const Usage& usage : wrapper.reducer.ledger().usage) {
    const Parameter& parameter = wrapper.reducer.registry()[static_cast<int>(rows.size())];
    rows.emplace_back(parameter.name, parameter.tensor.requires_grad(),
                      std::vector{usage.used_here, usage.used_anywhere, usage.marks, usage.late,
                                  usage.bytes_sent, usage.bytes_skipped});
  }
  return rows;
}

auto signatures_of(Wrapper& wrapper) {
  const Exclusive exclusive(wrapper);
  Registry& registry = wrapper.reducer.registry();
  std::vector<std::string> signatures;
  for (int index = 0; index < registry.size(); ++index) {
    signatures.push_back(registry.describe(registry[index].tensor));
  }
  return signatures;
}

template <Topic topic>
Bytes exchange(Wrapper& wrapper, const Bytes& mine) {
  const Exclusive exclusive(wrapper);
  Bytes merged;
  wrapper.reducer.communicate(
      [&] { merged = wrapper.connection->channel().exchange(topic, mine); });
  return merged;
}

void use_comm_hook(Wrapper& wrapper, py::object state, py::object hook, bool is_lone_subgroup) {
  auto wrapped = std::make_unique<c10d::PythonCommHook>(std::move(state), std::move(hook));
  const Exclusive exclusive(wrapper);
  // DDP does not regroup under that flag, and torchft counts on it.
  const bool keeps_first_layout = wrapper.reducer.options().find_unused_parameters;
  // A job whose data-parallel group happens to have one rank has neither of these habits.
  const bool averages_beyond_group =
      is_lone_subgroup && (keeps_first_layout || wrapper.reducer.group().is_written_in_python());
  wrapper.reducer.use_comm_hook(std::move(wrapped), {keeps_first_layout, averages_beyond_group});
}

// The translator is global, since a Fault may also pass through torch's binding of a collective.
void raise_faults_as(py::type refused, py::type peer_backward, py::type lost) {
  static const std::map<Fault::Kind, py::handle> types{
      {Fault::kRefused, refused.release()},
      {Fault::kPeerBackward, peer_backward.release()},
      {Fault::kLost, lost.release()}};
  py::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const Fault& fault) {
      PyObject* const type = types.at(fault.kind).ptr();
      PyErr_Occurred() ? py::raise_from(type, fault.what()) : py::set_error(type, fault.what());
    }
  });
}

void bind_connection(py::module_& module) {
  using Oldest = CollectivesInFlight::Oldest;
  py::class_<Oldest>(module, "OldestCollective")
      .def_readonly("group", &Oldest::group)
      .def_readonly("round", &Oldest::round)
      .def_readonly("seconds_since_launch", &Oldest::seconds_since_launch)
      .def_readonly("seconds_since_progress", &Oldest::seconds_since_progress)
      .def_readonly("may_be_misordered", &Oldest::may_be_misordered);
  py::class_<CollectivesInFlight>(module, "CollectivesInFlight")
      .def("oldest_incomplete", &CollectivesInFlight::oldest_incomplete, WithoutGil())
      .def("abort_if_tracking", &CollectivesInFlight::abort_if_tracking, WithoutGil());
  py::class_<Connection, std::shared_ptr<Connection>>(module, "Connection")
      .def(py::init([](int rank, std::vector<int> global_ranks) {
        return std::make_shared<Connection>(Ranks{rank, std::move(global_ranks)});
      }))
      .def("connect_sockets", locked(&Connection::connect_sockets))
      .def("connect_through_group", locked(&Connection::connect_through_group))
      .def("position", &Connection::position)
      .def("has_closed_link", &Connection::has_closed_link)
      .def("find_failure_before_model_collective",
           &Connection::find_failure_before_model_collective, WithoutGil())
      .def_readonly("in_flight", &Connection::in_flight);
}

void bind_timer(py::module_& module) {
  py::enum_<StepPhase>(module, "StepPhase")
      .value("BEFORE_FORWARD", StepPhase::kBeforeForward)
      .value("BACKWARD", StepPhase::kBackward);
  py::class_<TimedStep>(module, "TimedStep")
      .def_readonly("round", &TimedStep::round)
      .def_readonly("bytes_sent", &TimedStep::bytes_sent)
      .def_readonly("bytes_skipped", &TimedStep::bytes_skipped)
      .def_readonly("computing", &TimedStep::computing)
      .def_readonly("blocked", &TimedStep::blocked);
  py::class_<StepTimer>(module, "StepTimer")
      .def(py::init<c10::Device>())
      .def("begin_forward", &StepTimer::begin_forward)
      .def("enter", &StepTimer::enter)
      .def("end_step", &StepTimer::end_step)
      .def("recent_steps", &StepTimer::recent_steps)
      .def_static("begin_blocked", &StepTimer::begin_blocked)
      .def_static("end_blocked", &StepTimer::end_blocked)
      .def_static("steps_ended", &StepTimer::steps_ended)
      .def_static("is_blocked", &StepTimer::is_blocked);
}

void bind_join(py::module_& module) {
  py::enum_<TurnDecision::Step>(module, "Step")
      .value("NO_ROUND", TurnDecision::kNoRound)
      .value("ROUND", TurnDecision::kRound)
      .value("ALL_JOINED", TurnDecision::kAllJoined);
  module.def("serve_active_ranks", [](const Wrappers& joinables) {
    const Exclusive exclusive(*joinables.at(0));
    const TurnDecision decision = serve_active_ranks(joinables);
    return std::pair(decision.step, decision.wrapper);
  });
}

void bind_wrapper(py::module_& module) {
  py::class_<Options>(module, "Options")
      .def(py::init<std::vector<int64_t>, std::optional<c10::ScalarType>, bool, bool, bool,
                    int64_t>());
  py::class_<Expert>(module, "Expert").def(py::init<int, int, int64_t>());
  py::class_<ExpertSetup>(module, "ExpertSetup")
      .def(py::init(
          [](std::map<int, Expert> by_index, int most_groups, std::vector<GroupPtr> groups) {
            return ExpertSetup{{std::move(by_index), most_groups}, std::move(groups)};
          }));
  py::enum_<Interconnect>(module, "Interconnect")
      .value("ONE_HOST", Interconnect::kOneHost)
      .value("PCIE", Interconnect::kPcie)
      .value("NVLINK", Interconnect::kNvlink);
  py::class_<BufferState>(module, "BufferState")
      .def_readwrite("are_due", &BufferState::are_due)
      .def_readwrite("are_wanted", &BufferState::are_wanted)
      .def_readwrite("has_hook_futures", &BufferState::has_hook_futures);
  py::enum_<ForwardKind>(module, "ForwardKind")
      .value("SYNCHRONISING", ForwardKind::kSynchronising)
      .value("NO_SYNC", ForwardKind::kNoSync)
      .value("TRAINS_NOTHING", ForwardKind::kTrainsNothing);
  py::class_<Wrapper, std::shared_ptr<Wrapper>>(module, "Wrapper")
      .def(py::init(&make_wrapper))
      .def_readonly("creation_order", &Wrapper::creation_order)
      .def_readonly("timer", &Wrapper::timer)
      .def_property_readonly("number_in_group",
                             [](const Wrapper& self) { return self.reducer.number_in_group(); })
      .def_readonly("buffers", &Wrapper::buffers)
      .def_property_readonly("rank_name",
                             [](const Wrapper& self) { return self.connection->ranks.my_name(); })
      .def("is_armed", &Wrapper::is_armed, WithoutGil())
      .def_property_readonly("has_open_round",
                             [](const Wrapper& self) { return self.reducer.round() != nullptr; })
      .def_property_readonly("rounds_opened", &Wrapper::rounds_opened)
      .def("confirm_parameters_before_backward", &Wrapper::confirm_parameters_before_backward)
      .def("finish_connecting", locked(&Wrapper::finish_connecting))
      .def("set_interconnect", locked(&Reducer::set_interconnect))
      .def("use_shared_memory", locked(&Reducer::use_shared_memory))
      .def("use_process_group", locked(&Reducer::use_process_group))
      .def("use_comm_hook", &use_comm_hook)
      .def("promise_static_graph", locked(&Reducer::promise_static_graph))
      .def("set_sync_wanted", locked(&Wrapper::set_sync_wanted))
      .def("begin_step", locked(&Wrapper::begin_step))
      .def("take_round_of_constant_loss", locked(&Wrapper::take_round_of_constant_loss))
      .def("allow_round", locked(&Wrapper::allow_round))
      .def("end_step", locked(&Wrapper::end_step))
      .def_property_readonly("has_local_gradients", &Wrapper::has_local_gradients)
      .def("arm_without_forward", locked(&Wrapper::arm_without_forward))
      .def("begin_join", locked(&Wrapper::begin_join))
      .def("end_join", locked(&Wrapper::end_join))
      .def("update_parameters", locked(&Wrapper::update_parameters))
      .def("begin_forward", locked(&Wrapper::begin_forward))
      .def("end_forward", locked(&Wrapper::end_forward))
      .def("prepare_for_backward", locked(&Wrapper::prepare_for_backward))
      .def("finalize_backward", locked(&Reducer::finalize_backward))
      .def("forget_closed_round", locked(&Reducer::forget_closed_round))
      .def("sync_gradients", locked(&sync_gradients))
      .def("serve_shards_until_all_have_come",
           [](const Wrapper& self) {
             const Exclusive exclusive(self);
             serve_shards_until_all_have_come(self);
           })
      .def("announce_no_round", locked(&announce_no_round))
      .def("broadcast_buffers", locked(&broadcast_buffers))
      .def("run_buffer_hook_in_turn", locked(&run_buffer_hook_in_turn))
      .def("exchange_least", &exchange<Topic::kFirst>)
      .def("exchange_lines", &exchange<Topic::kLines>)
      .def("detach", locked(&Wrapper::detach))
      .def("stats", &stats_of)
      .def("usage", &usage_of)
      .def("signatures", &signatures_of);
}

}  // namespace
}  // namespace flexreduce

PYBIND11_MODULE(_C, module) {
  using namespace flexreduce;
  bind_connection(module);
  bind_sharded(module);
  bind_timer(module);
  bind_join(module);
  bind_wrapper(module);
  module.def("elements_reduced_by_user", &elements_reduced_by_user);
  module.def("fingerprint", &fingerprint);
  module.def("pack_kernels", &pack_kernels);
  module.def("raise_faults_as", &raise_faults_as);
  module.def("watch_model_collectives", &watch_model_collectives);
  module.def("wrap_run_backward", &wrap_run_backward);
}
