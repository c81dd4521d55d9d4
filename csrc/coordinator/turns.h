// Gives the steps of a process group's wrappers one order on all ranks. schedule/turn.h says what a
// turn is.
//
// A round needs a turn only if some rank could be doing something else: when the group has several
// wrappers, inside `Join`, or while the module's buffers are due. All ranks know these alike.
//
// The wrappers that are passed in share one connection, and the caller holds its mutex.
#pragma once

#include "coordinator/wrapper.h"
#include "schedule/turn.h"

namespace flexreduce {

enum class Urgency { kMayPutOff, kMustFinish };

// These rounds are open in a running backward. Starts one of them, if every rank can run it now.
void start_first_round(const Wrappers& open, Urgency urgency);
// Whether no rank can have another step of any wrapper before this one's round.
bool is_only_possible_round(const Wrapper& wrapper);
// Closes these rounds, beginning with one that has started. An error in one is raised on every
// rank, and then the caller must discard the rest.
void close_rounds(Wrappers open, const std::optional<Fault>& failure);
// `sync_gradients()`.
// With a `failure`, the round raises that on every rank.
void sync_gradients(const std::shared_ptr<Wrapper>& wrapper, std::optional<std::string> failure);

// For a forward outside backward, when the buffers are due. They `stay_due` if the forward trains
// nothing, so that no round will make them due again. They `have_changed` if their names, shapes or
// types have, since the ranks compared those.
void broadcast_buffers(const std::shared_ptr<Wrapper>& wrapper, bool stay_due, bool have_changed);
// For a forward of a wrapper with a buffer hook, which runs every time. Returns false if that
// needs no turn, and then leaves the hook to the caller.
bool run_buffer_hook_in_turn(const std::shared_ptr<Wrapper>& wrapper);

// Tells the ranks that have joined that this forward will have no round.
void announce_no_round(const std::shared_ptr<Wrapper>& wrapper);
// Takes one turn as a rank that has joined. A round that raised comes back as kAskAgain.
TurnDecision serve_active_ranks(const Wrappers& joinables);

// Every rank calls this before the same steps. See [Note: Sharded models go first].
void serve_shards_until_all_have_come(const Wrapper& wrapper);

}  // namespace flexreduce
