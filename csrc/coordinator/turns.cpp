#include "coordinator/turns.h"

#include <c10/util/ScopeExit.h>

#include "coordinator/sharded.h"

namespace flexreduce {
namespace {

struct Turn {
  TurnDecision decision;
  TurnRequest merged;
};

bool is_connected(const std::shared_ptr<Wrapper>& wrapper) {
  return wrapper->reducer.number_in_group() > 0;
}

bool needs_turn(const Wrapper& wrapper) {
  return wrapper.connection->has_several_wrappers || wrapper.join || wrapper.buffers.are_due;
}

std::shared_ptr<Wrapper> with_number(const Wrappers& wrappers, int number) {
  for (const auto& wrapper : wrappers) {
    if (wrapper->reducer.number_in_group() == number) return wrapper;
  }
  throw Fault(Fault::kLost, c10::str("other ranks use wrapper ", number,
                                     ", in order of construction, which this rank has dropped"));
}

// Prefers a copy that the caller is about to use, and otherwise takes the newest.
std::shared_ptr<Wrapper> copy_of(int constructor_call, const Wrappers& own) {
  Wrappers candidates = own;
  const Wrappers others = wrappers_on(*own.front()->connection);
  candidates.insert(candidates.end(), others.rbegin(), others.rend());
  for (const auto& wrapper : candidates) {
    if (!is_connected(wrapper) && wrapper->constructor_call == constructor_call) return wrapper;
  }
  throw Fault(Fault::kLost,
              c10::str("other ranks use a copy of a wrapper that ",
                       own.front()->connection->ranks.my_name(),
                       " has not copied. One rank alone may copy a wrapper, but may then use only "
                       "the copy's `module`"));
}

// As in DDP, it is the first rank, but inside `Join` the last one that is still active.
int source_of_buffers(const Wrapper& wrapper, const Bits& joined_ranks) {
  if (!wrapper.join) return 0;
  int source = wrapper.connection->ranks.size() - 1;
  while (joined_ranks[source]) --source;
  return source;
}

void copy_buffers(Wrapper& wrapper, const TurnRequest& merged) {
  wrapper.buffers.are_due = merged.buffers_stay_due[wrapper.reducer.number_in_group()];
  // A rank that asked for another wrapper's buffers has not looked at these.
  const bool may_have_changed = merged.may_have_changed_buffers || merged.buffers.count() > 1;
  wrapper.callbacks->broadcast_buffers(source_of_buffers(wrapper, merged.joined_ranks),
                                       current_task() != kNoTask, may_have_changed);
}

// Takes one turn on behalf of `own`, and carries out the steps that need nothing of the caller.
// If an earlier request is still unanswered, it finishes that turn instead.
Turn take_turn(const Wrappers& own, const TurnRequest& request) {
  Wrapper& first = *own.front();
  if (!first.connection->is_connected() || !first.connection->channel().is_running()) {
    serve_shards_until_all_have_come(first);
  }
  Turn turn;
  first.reducer.communicate([&] {
    if (!first.connection->is_connected()) first.callbacks->connect_group();
    Channel& channel = first.connection->channel();
    if (!channel.is_running()) channel.start(Topic::kTurn, request.encode());
    const TurnRequest merged = TurnRequest::decode(channel.finish());
    turn = {decide(merged), merged};
    if (turn.decision.step == TurnDecision::kConnectCopy) {
      const auto mismatch = copy_of(turn.decision.wrapper, own)->callbacks->connect_wrapper();
      if (mismatch) throw Fault(Fault::kRefused, *mismatch);
    } else if (turn.decision.step == TurnDecision::kBroadcastBuffers) {
      copy_buffers(*with_number(wrappers_on(*first.connection), turn.decision.wrapper), merged);
    }
  });
  return turn;
}

// Says which rounds this rank can run now, and that it can run no others.
TurnRequest request_for_rounds(const Wrappers& ready) {
  TurnRequest request;
  for (const auto& wrapper : ready) {
    if (is_connected(wrapper)) {
      request.rounds.set(wrapper->reducer.number_in_group());
      const Round* const round = wrapper->reducer.round();
      if (round && round->kind() == RoundKind::kAuxiliary) {
        request.auxiliary_rounds.set(wrapper->reducer.number_in_group());
      }
    } else {
      request.copies.set(wrapper->constructor_call);
    }
  }
  for (int number = 1; number <= ready.front()->connection->wrapper_count(); ++number) {
    if (!request.rounds[number]) request.not_ready.set(number);
  }
  return request;
}

// Asks for a step of this wrapper until it is chosen. `fill` makes the request, given its number.
void ask_for(const std::shared_ptr<Wrapper>& wrapper, TurnDecision::Step step,
             c10::function_ref<void(TurnRequest&, int)> fill) {
  for (;;) {
    TurnRequest request;
    if (is_connected(wrapper)) {
      fill(request, wrapper->reducer.number_in_group());
    } else {
      request.copies.set(wrapper->constructor_call);
    }
    const TurnDecision decision = take_turn({wrapper}, request).decision;
    if (decision.step == step && decision.wrapper == wrapper->reducer.number_in_group()) return;
  }
}

// Every rank takes part in this, and gets the same error.
Fault explain_conflict(Wrapper& own, const TurnRequest& request, int wanted,
                       const std::optional<Fault>& failure) {
  std::optional<Fault> fault;
  own.reducer.communicate([&] {
    Channel& channel = own.connection->channel();
    if ((fault = channel.fault_of_lowest_rank(failure))) return;
    const std::string asker = channel.lowest_rank_where(request.rounds[wanted]);
    const std::string other = channel.lowest_rank_where(request.not_ready[wanted]);
    fault.emplace(Fault::kRefused,
                  c10::str(asker, " is synchronising wrapper ", wanted,
                           ", in order of construction, while ", other,
                           " is waiting for another. Ranks that call sync_gradients() on several "
                           "wrappers must do so in the same order, and a Join must list every "
                           "wrapper that is trained inside it. No gradient has been changed"));
  });
  return *fault;
}

// Starts whichever of these rounds is to close next, and returns its wrapper.
std::shared_ptr<Wrapper> start_next_round(const Wrappers& open,
                                          const std::optional<Fault>& failure) {
  for (const auto& wrapper : open) {
    if (wrapper->reducer.round()->state() != RoundState::kWaiting) return wrapper;
  }
  for (;;) {  // A turn that broadcasts the buffers may be the last that is needed.
    for (const auto& wrapper : open) {
      if (!is_connected(wrapper) || needs_turn(*wrapper)) continue;
      serve_shards_until_all_have_come(*wrapper);
      wrapper->start_round_at_close({});
      return wrapper;
    }
    const TurnRequest request = request_for_rounds(open);
    const auto [decision, merged] = take_turn(open, request);
    if (decision.step == TurnDecision::kConflict) {
      throw explain_conflict(*open.front(), request, decision.wrapper, failure);
    }
    if (decision.step != TurnDecision::kRound) continue;
    const auto wrapper = with_number(open, decision.wrapper);
    wrapper->start_round_at_close(merged);
    return wrapper;
  }
}

// Returns whether all ranks have answered in time.
bool ask_with_patience(Wrapper& wrapper, const TurnRequest& request) {
  serve_shards_until_all_have_come(wrapper);
  bool is_answered = false;
  wrapper.reducer.communicate([&] {
    wrapper.connection->channel().start(Topic::kTurn, request.encode());
    is_answered = wrapper.connection->channel().wait_for(kSecondsToWaitInBackward);
  });
  return is_answered;
}

}  // namespace

void serve_shards_until_all_have_come(const Wrapper& wrapper) {
  if (ShardedModels* const sharded = ShardedModels::instance) {
    sharded->before_wrapper_waits(wrapper.reducer.group().process_group());
  }
}

void start_first_round(const Wrappers& open, Urgency urgency) {
  Connection& connection = *open.front()->connection;
  for (;;) {
    // Peers may have reached another wrapper, so a rank that has only new copies takes turns too.
    if (!connection.has_several_wrappers) {
      const auto only = std::find_if(open.begin(), open.end(), is_connected);
      if (only == open.end()) return;
      if (!needs_turn(**only)) return (*only)->start_round({});
    }
    if (!connection.allows_turns_in_backward()) return;
    TurnRequest request = request_for_rounds(open);
    request.copies = {};  // Their first round holds its buckets, so they connect at the close.
    request.may_open_more_rounds = true;
    if (urgency == Urgency::kMayPutOff && !ask_with_patience(*open.front(), request)) return;
    const auto [decision, merged] = take_turn(open, request);
    if (decision.step == TurnDecision::kAskAgain) return;
    if (decision.step != TurnDecision::kRound) continue;
    return with_number(open, decision.wrapper)->start_round(merged);
  }
}

bool is_only_possible_round(const Wrapper& wrapper) {
  return wrapper.reducer.number_in_group() > 0 && !needs_turn(wrapper) &&
         wrappers_on(*wrapper.connection).size() == all_wrappers().size();
}

void close_rounds(Wrappers open, const std::optional<Fault>& failure) {
  const StepTimer::Blocked blocked;
  for (const auto& wrapper : open) {
    if (failure) wrapper->reducer.announce_failure();
  }
  while (!open.empty()) {
    const std::shared_ptr<Wrapper> wrapper = start_next_round(open, failure);
    wrapper->close_round(failure);
    open.erase(std::find(open.begin(), open.end(), wrapper));
  }
}

void sync_gradients(const std::shared_ptr<Wrapper>& wrapper, std::optional<std::string> failure) {
  if (wrapper->reducer.round() || current_task() != kNoTask) {
    throw Fault(Fault::kRefused, "sync_gradients() was called during backward on " +
                                     wrapper->connection->ranks.my_name() +
                                     ": call it after backward returns");
  }
  wrapper->reducer.registry().copy_overlapping_gradients();
  const auto discard = c10::make_scope_exit([&] { wrapper->reducer.discard_round(); });
  wrapper->open_round(RoundKind::kSyncGradients, HoldReason::kNoBackward);
  close_rounds({wrapper},
               failure ? std::optional(Fault(Fault::kPeerBackward, *failure)) : std::nullopt);
  wrapper->after_round();
}

void broadcast_buffers(const std::shared_ptr<Wrapper>& wrapper, bool stay_due, bool have_changed) {
  const StepTimer::Blocked blocked;
  const double seconds_before = wrapper->connection->seconds_waited;
  ask_for(wrapper, TurnDecision::kBroadcastBuffers, [=](TurnRequest& request, int number) {
    request.buffers.set(number);
    if (stay_due) request.buffers_stay_due.set(number);
    request.may_have_changed_buffers = have_changed;
  });
  wrapper->reducer.note_wait_for_buffers(wrapper->connection->seconds_waited - seconds_before);
}

bool run_buffer_hook_in_turn(const std::shared_ptr<Wrapper>& wrapper) {
  if (current_task() != kNoTask || (is_connected(wrapper) && !needs_turn(*wrapper))) return false;
  broadcast_buffers(wrapper, /*stay_due=*/false, /*have_changed=*/false);
  return true;
}

void announce_no_round(const std::shared_ptr<Wrapper>& wrapper) {
  ask_for(wrapper, TurnDecision::kNoRound,
          [](TurnRequest& request, int number) { request.no_rounds.set(number); });
}

TurnDecision serve_active_ranks(const Wrappers& joinables) {
  TurnRequest request;
  request.not_ready = request_for_rounds(joinables).not_ready;
  request.joined_ranks.set(joinables.front()->connection->ranks.rank);
  const auto [decision, merged] = take_turn(joinables, request);
  if (decision.step == TurnDecision::kConflict) {
    explain_conflict(*joinables.front(), request, decision.wrapper, std::nullopt);
  }
  if (decision.step != TurnDecision::kRound) return decision;

  const auto wrapper = with_number(joinables, decision.wrapper);
  const auto discard = c10::make_scope_exit([&] { wrapper->reducer.discard_round(); });
  wrapper->open_round(RoundKind::kJoined, HoldReason::kNoBackward);
  wrapper->start_round_at_close(merged);
  try {
    wrapper->close_round(std::nullopt);
  } catch (const Fault& fault) {
    if (fault.kind == Fault::kLost) throw;
    return {TurnDecision::kAskAgain};  // The active ranks have the error, and may try again.
  }
  wrapper->after_round();
  return decision;
}

}  // namespace flexreduce
