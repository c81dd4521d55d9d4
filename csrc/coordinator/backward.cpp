#include "coordinator/backward.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

namespace flexreduce {
namespace {

// What a call leaves in its thread's state.
struct CallInfo final : c10::DebugInfoBase {
  static const CallInfo* current() {
    return dynamic_cast<const CallInfo*>(c10::ThreadLocalDebugInfo::get(own_thread_state_key()));
  }
  static bool is_in_inner_call() { return current() && current()->is_inner; }

  std::shared_ptr<Backward> backward;
  bool is_inner = false;
  const Node* calling_node = nullptr;  // The outermost task's node that is waiting for this call.
};

const std::shared_ptr<Backward>& backward_without_call() {
  static const auto* const backward = new std::shared_ptr(std::make_shared<Backward>());
  return *backward;
}

void report_communication(Wrapper& wrapper, const Communication& communication) {
  if (communication.group->getSize() == 1 || wrapper.connection->ranks.size() == 1) return;
  const std::lock_guard lock(wrapper.connection->mutex);
  if (communication.kind == Communication::kCollective &&
      wrapper.has_all_ranks_in(*communication.group)) {
    wrapper.reducer.before_collective();
  } else {
    wrapper.communication_reporter.report(communication);
  }
}

// Closes each group's rounds, and returns the first error. All ranks of a group get that error, so
// later groups with the same ranks are skipped. A group with other ranks is closed as failed, so
// that they stop waiting.
std::exception_ptr close_groups(const std::vector<Wrappers>& groups, bool has_failed,
                                std::set<std::vector<int>> ranks_that_raised) {
  std::exception_ptr first_error;
  for (const Wrappers& open : groups) {
    Connection& connection = *open.front()->connection;
    const std::lock_guard lock(connection.mutex);
    std::optional<Fault> failure;
    if (has_failed || first_error) failure = Fault::backward_raised(connection.ranks.my_name());
    try {
      if (!ranks_that_raised.count(connection.ranks.global_ranks)) close_rounds(open, failure);
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
      ranks_that_raised.insert(connection.ranks.global_ranks);
    }
    for (const auto& wrapper : open) wrapper->reducer.discard_round();
  }
  return first_error;
}

}  // namespace

// Owned by a task's final callback, which the engine destroys without calling if the task fails.
// That happens on the last thread to let go of the task, so none of its nodes is still running.
class Backward::TaskEnd {
 public:
  explicit TaskEnd(std::shared_ptr<Backward> backward) : backward_(std::move(backward)) {}
  TaskEnd(const TaskEnd&) = delete;

  ~TaskEnd() {
    if (backward_) backward_->task_failed();
  }

  void run() {
    const std::shared_ptr<Backward> backward = std::move(backward_);
    try {
      backward->task_succeeded();
    } catch (...) {
      backward->note_error(std::current_exception());
      throw;
    }
  }

 private:
  std::shared_ptr<Backward> backward_;
};

Backward::Call::Call() {
  const auto info = std::make_shared<CallInfo>();
  if (current_task() != kNoTask) {
    backward_ = current();
    const std::lock_guard lock(backward_->mutex_);
    const NodePtr node = torch::autograd::get_current_node();
    // With no current node this is a final callback. The outer graph has been run, so its rounds
    // close now, and this call stands alone, whether or not our own callback came first.
    info->is_inner = node || CallInfo::is_in_inner_call();
    if (!info->is_inner) backward_->end(false);
    info->calling_node =
        CallInfo::is_in_inner_call() ? CallInfo::current()->calling_node : node.get();
    // Only here is the outer task current, so that we can read its graph and hear of its end.
    if (backward_->watch_current_task()) backward_->open_rounds_in_graph(nullptr, nullptr);
  }
  is_outermost_ = !info->is_inner;
  if (is_outermost_) backward_ = std::make_shared<Backward>();
  info->backward = backward_;
  guard_.emplace(own_thread_state_key(), info);
}

void Backward::Call::stand_in_for_awaited_backwards() {
  const std::lock_guard lock(backward_->mutex_);
  for (const auto& wrapper : all_wrappers()) {
    const std::lock_guard connection_lock(wrapper->connection->mutex);
    if (wrapper->take_constant_loss()) backward_->participant(wrapper).part = Participant::kRound;
  }
}

void Backward::Call::returned() {
  if (is_outermost_) backward_->end(false);
}

Backward::Causes Backward::Call::raised() {
  std::unique_lock lock(backward_->mutex_);
  if (is_outermost_) {
    backward_->task_ended_.wait(lock, [this] { return backward_->running_tasks_ == 0; });
    backward_->end(true);
  }
  return std::exchange(backward_->causes_, {});
}

std::shared_ptr<Backward> Backward::current() {
  const CallInfo* const info = CallInfo::current();
  return info ? info->backward : backward_without_call();
}

// Returns whether the task is an outermost one that was not yet watched.
bool Backward::watch_current_task() {
  // With no current node, the task is in its final callbacks, and has nothing more to run.
  if (CallInfo::is_in_inner_call() || !torch::autograd::get_current_node()) return false;
  if (std::count(watched_tasks_.begin(), watched_tasks_.end(), current_task())) return false;
  watched_tasks_.push_back(current_task());
  ++running_tasks_;
  torch::autograd::Engine::get_default_engine().queue_callback(
      [end = std::make_shared<TaskEnd>(shared_from_this())] { end->run(); });
  return true;
}

void Backward::open_rounds_in_graph(const Wrapper* reached, const Forward* output_of) {
  // An inner backward that C++ started looks like an outermost one, unless we have seen that first.
  const bool is_outermost_task = watched_tasks_.size() == 1;
  for (const auto& wrapper : all_wrappers()) {
    open_round_if_involved(wrapper,
                           wrapper.get() == reached ? wrapper->involvement_at_hook(output_of)
                                                    : wrapper->involvement_in_graph(),
                           is_outermost_task);
  }
  if (is_outermost_task) start_first_group(Urgency::kMayPutOff);
}

// NCCL wants one order across groups too, so only the first group launches during backward.
void Backward::start_first_group(Urgency urgency) {
  const std::vector<Wrappers> groups = rounds_by_group();
  if (groups.empty()) return;
  const std::lock_guard lock(groups.front().front()->connection->mutex);
  if (urgency == Urgency::kMustFinish && !must_start_before_collective(groups.front())) return;
  if (!may_start_early_) {
    const GroupPtr& group = groups.front().front()->reducer.group().process_group();
    may_start_early_ = !sharded || sharded->agree_to_overlap(group);
  }
  if (!*may_start_early_) {
    for (const auto& wrapper : groups.front()) wrapper->hold_round_for_sharded_model();
    return;
  }
  try {
    start_first_round(groups.front(), urgency);
  } catch (const Fault&) {
    // The peers have the same error, and will not wait to hear that this backward has failed.
    for (const auto& wrapper : groups.front()) {
      wrapper->stop_following();
      wrapper->reducer.discard_round();
      participant(wrapper).part = Participant::kNoSync;
    }
    throw;
  }
}

// Peers whose round has started launch buckets before the model's next collective, so this rank
// must too, although it has put off its turn, or has opened its round only in an inner backward.
// Peers may have reached other wrappers by now, so nothing about this rank's wrappers may decide.
bool Backward::must_start_before_collective(const Wrappers& group) const {
  const auto is_waiting = [](const auto& wrapper) {
    return wrapper->reducer.round()->state() == RoundState::kWaiting;
  };
  if (!std::all_of(group.begin(), group.end(), is_waiting)) return false;
  Connection& connection = *group.front()->connection;
  if (connection.is_connected() && connection.channel().is_running()) return true;
  // With a sharded model in the process, peers have already heard that this rank holds its buckets.
  return !may_start_early_ && !sharded && communications_.empty();
}

Backward::Participant& Backward::participant(const std::shared_ptr<Wrapper>& wrapper) {
  const auto is_older = [&](const Participant& each) {
    return each.wrapper->creation_order < wrapper->creation_order;
  };
  const auto place = std::partition_point(participants_.begin(), participants_.end(), is_older);
  if (place != participants_.end() && place->wrapper == wrapper) return *place;
  return *participants_.insert(place, {wrapper, Participant::kBypassed, std::nullopt});
}

void Backward::open_round_if_involved(const std::shared_ptr<Wrapper>& wrapper,
                                      const Involvement& involvement, bool is_outermost_task) {
  if (involvement.is_no_sync) participant(wrapper).part = Participant::kNoSync;
  if (!involvement.round && !(involvement.is_no_sync && is_outermost_task)) return;
  const std::lock_guard lock(wrapper->connection->mutex);
  if (!involvement.round) return wrapper->begin_no_sync_backward();
  if (wrapper->reducer.round()) return;  // Another thread's backward has just opened it.
  // Reading the graph may raise, and the peers must then hear that this round has failed.
  const auto note_round = c10::make_scope_exit([&] {
    if (wrapper->reducer.round()) participant(wrapper).part = Participant::kRound;
  });
  Opening opening = Opening::kInOutermostTask;
  if (!is_outermost_task) {
    const bool is_alone = !sharded && communications_.empty() && is_only_possible_round(*wrapper);
    opening = is_alone ? Opening::kInInnerTaskAlone : Opening::kInInnerTask;
  }
  wrapper->open_round_in_backward(*involvement.round, opening);
  for (const Communication& earlier : communications_) report_communication(*wrapper, earlier);
}

void Backward::on_hook(const std::shared_ptr<Wrapper>& wrapper, const Forward* output_of) {
  const std::lock_guard lock(mutex_);
  if (watch_current_task()) {
    open_rounds_in_graph(wrapper.get(), output_of);
  } else if (participant(wrapper).part != Participant::kRound) {
    open_round_if_involved(wrapper, wrapper->involvement_at_hook(output_of), false);
  }
  Participant& own = participant(wrapper);
  if (own.part == Participant::kBypassed && !output_of && !own.graph) {
    own.graph = wrapper->read_bypassing_graph();
  }
  const CallInfo* const call = CallInfo::current();
  if (call && call->calling_node) wrapper->note_reentry(*call->calling_node);
}

void Backward::on_sharded_hook() {
  const std::lock_guard lock(mutex_);
  if (watch_current_task()) open_rounds_in_graph(nullptr, nullptr);
}

bool Backward::may_have_started_rounds() {
  const std::lock_guard lock(mutex_);
  return may_start_early_.value_or(false);
}

void Backward::before_communication(const Communication& communication) {
  const std::lock_guard lock(mutex_);
  if (watch_current_task()) open_rounds_in_graph(nullptr, nullptr);
  if (communication.group->getSize() > 1 && communication.kind == Communication::kCollective) {
    start_first_group(Urgency::kMustFinish);
  }
  if (running_tasks_ > 0) communications_.push_back(communication);
  for (const Participant& each : participants_) {
    if (each.part == Participant::kRound) report_communication(*each.wrapper, communication);
  }
}

void Backward::wait_for(c10d::Work& work) {
  const std::lock_guard lock(mutex_);
  const std::vector<Wrappers> groups = rounds_by_group();
  if (groups.empty()) return;
  Wrapper& wrapper = *groups.front().front();
  const std::lock_guard connection_lock(wrapper.connection->mutex);
  wrapper.reducer.wait_for_model_collective(work);
}

void Backward::note_error(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  try {
    std::rethrow_exception(error);
  } catch (const Fault& fault) {
    causes_.thrown_in_task = fault;
  } catch (...) {
  }
}

// In order of construction, but for a group that has begun to launch, which comes first.
std::vector<Wrappers> Backward::rounds_by_group() const {
  std::vector<Wrappers> groups;
  for (const auto& [wrapper, part, graph] : participants_) {
    if (part != Participant::kRound) continue;
    auto group = groups.begin();
    while (group != groups.end() && group->front()->connection != wrapper->connection) ++group;
    if (group == groups.end()) group = groups.emplace(group);
    group->push_back(wrapper);
    const std::lock_guard lock(wrapper->connection->mutex);
    if (wrapper->reducer.round()->state() != RoundState::kWaiting) {
      std::rotate(groups.begin(), group, std::next(group));
    }
  }
  return groups;
}

void Backward::task_succeeded() {
  const std::lock_guard lock(mutex_);
  --running_tasks_;
  task_ended_.notify_all();
  // In a final callback there is a current node only if that node has started this task.
  if (const NodePtr calling_node = torch::autograd::get_current_node()) {
    for (const Participant& each : participants_) each.wrapper->note_reentry(*calling_node);
    if (this != backward_without_call().get()) return;
  }
  if (running_tasks_ == 0) end(false);
}

void Backward::task_failed() noexcept {
  const std::lock_guard lock(mutex_);
  --running_tasks_;
  task_ended_.notify_all();
  // A call from Python ends its rounds on its own thread, where it still has the caller's streams.
  if (running_tasks_ == 0 && this == backward_without_call().get()) end(true);
}

// A reentrant checkpoint hides parameters, so only the end shows which ones a backward reaches.
std::exception_ptr Backward::open_auxiliary_rounds() {
  Wrappers involved;
  for (const Participant& each : participants_) {
    if (each.part != Participant::kBypassed) involved.push_back(each.wrapper);
  }
  for (Participant& each : participants_) {
    if (each.part != Participant::kBypassed || !each.graph) continue;
    const std::lock_guard lock(each.wrapper->connection->mutex);
    if (!each.wrapper->is_auxiliary_backward(each.graph->ids, involved)) continue;
    try {
      each.wrapper->open_auxiliary_round();
    } catch (...) {
      return std::current_exception();
    }
    each.part = Participant::kRound;
  }
  return nullptr;
}

void Backward::end(bool has_failed) {
  const std::lock_guard lock(mutex_);
  std::exception_ptr sharded_error;
  try {
    if (sharded) sharded->close(has_failed);
  } catch (...) {
    sharded_error = std::current_exception();
  }
  const std::exception_ptr refusal = open_auxiliary_rounds();
  const std::vector<Wrappers> groups = rounds_by_group();
  std::set<std::vector<int>> ranks_that_raised;
  for (const Wrappers& group : groups) {
    if (sharded && (has_failed || sharded_error) && !may_have_started_rounds() &&
        sharded->has_raised_on_all_of(group.front()->reducer.group().process_group())) {
      ranks_that_raised.insert(group.front()->connection->ranks.global_ranks);
    }
  }
  const std::vector<Participant> participants = std::exchange(participants_, {});
  watched_tasks_.clear();
  communications_.clear();
  may_start_early_.reset();
  for (const Participant& each : participants) {
    if (each.part == Participant::kRound) each.wrapper->stop_following();
  }
  const bool was_aborted = std::any_of(groups.begin(), groups.end(), [](const Wrappers& group) {
    return group.front()->connection->in_flight.abort_reason().has_value();
  });
  const std::exception_ptr error =
      close_groups(groups, has_failed || sharded_error || refusal, std::move(ranks_that_raised));
  std::vector<std::vector<at::Tensor>> reached;
  for (const Participant& each : participants) {
    const std::lock_guard connection_lock(each.wrapper->connection->mutex);
    reached.push_back(each.wrapper->end_backward(each.part == Participant::kRound));
  }
  if (sharded_error) std::rethrow_exception(sharded_error);
  if (has_failed && was_aborted) causes_.abort = error;
  if (has_failed) return;  // The backward's own exception is on its way to the user.
  if (refusal || error) std::rethrow_exception(refusal ? refusal : error);
  for (size_t at = 0; at < participants.size(); ++at) {
    const auto& [wrapper, part, graph] = participants[at];
    const std::lock_guard connection_lock(wrapper->connection->mutex);
    if (part == Participant::kRound) wrapper->after_round();
    if (part == Participant::kNoSync) wrapper->report_local_gradients("no_sync", reached[at]);
    // A round that is open now belongs to another thread's backward, and has these gradients too.
    if (part != Participant::kBypassed || wrapper->reducer.round()) continue;
    // A penalty on the weights gives every rank the same gradient, and needs no round.
    if (graph && graph->has_layer_on_data) wrapper->report_local_gradients("bypass", reached[at]);
  }
}

}  // namespace flexreduce
