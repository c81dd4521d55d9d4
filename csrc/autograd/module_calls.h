// Remembers which calls of sharded modules made which nodes, so that a graph shows where its
// backward enters each module. A thread numbers its nodes in sequence, so it is enough to note the
// number at which the running call changes.
//
// Everything here is called with the GIL, which guards the notes.
#pragma once

#include <vector>

#include "autograd/engine.h"

namespace flexreduce {

struct ModuleCall {
  int64_t module;                      // A number by which Python knows it.
  std::shared_ptr<ModuleCall> caller;  // The call of the enclosing sharded module, if there is one.
};

// The nodes that this thread makes from now on belong to this call, or to none if it is null.
void set_running_call(std::shared_ptr<ModuleCall> call);

struct CallsInGraph {
  // The nodes of a call that backward can come to from outside that call.
  std::vector<std::pair<NodePtr, std::shared_ptr<ModuleCall>>> entries;
  std::vector<at::Tensor> leaves;
};

// With `lists_all_nodes`, every node of a call counts as an entry.
CallsInGraph find_calls(const std::vector<NodePtr>& roots, bool lists_all_nodes);

}  // namespace flexreduce
