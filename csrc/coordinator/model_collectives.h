#pragma once

#include <functional>

#include "transport/group.h"

namespace flexreduce {

// From now on, a backward hears of each c10d operator that the model calls in it, before that runs.
void watch_model_collectives();

// A listener is called, with the group and the operator's name, before each c10d operator that runs
// in a backward or on a thread that has called `listen_on_this_thread`. If the caller is about to
// block on that operator, a waiter that the listener returns does the waiting.
using CollectiveWaiter = std::function<void(c10d::Work&)>;
using CollectiveListener = std::function<CollectiveWaiter(const GroupPtr&, const std::string&)>;

void set_collective_listener(CollectiveListener listener);
void listen_on_this_thread();

}  // namespace flexreduce
