// Finds the casts through which parameters enter the graph, as all weights do under autocast.
//
// The backward of such a cast reads a narrow gradient and writes a wide one, which is then read and
// written again to be packed or accumulated. If the reducer takes the narrow gradient instead, one
// pass over memory does both. Widening loses nothing, so the bits are the same.
#pragma once

#include "autograd/forwards.h"

namespace flexreduce {

struct Cast {
  Node* node;
  Node* accumulator;
  int id;
};

bool is_cast(const Node& node);

// The casts in the current task that are their parameter's only use.
std::vector<Cast> find_casts(const IdsByTensor& ids);

}  // namespace flexreduce
