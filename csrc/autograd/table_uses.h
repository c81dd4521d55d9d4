// Finds the nodes of a backward that give an embedding table its gradient.
//
// Autograd sums what they give before the table's accumulator runs, at the very end of backward.
// For a split table (see schedule/embedding_rows.h) a hook on each node takes that part out of the
// graph, and adds it to `.grad` at once. A part that no hook takes still arrives through the
// accumulator.
#pragma once

#include <c10/util/FunctionRef.h>

#include "autograd/forwards.h"

namespace flexreduce {

struct TableUses {
  int id;
  Node* accumulator;
  std::vector<Node*> lookups;
  std::vector<at::Tensor> indices;  // One for each lookup.
  std::vector<Node*> others;        // They give the dense part.
};

bool is_lookup(const Node& node);
// Whether anything but one wrapper would see the table's gradient on its way into `.grad`.
bool has_other_hooks(Node& accumulator);
// `lookups` are all those in the current task's graph.
std::vector<TableUses> find_table_uses(const std::vector<Node*>& lookups, const IdsByTensor& ids,
                                       c10::function_ref<bool(int id)> may_split);

}  // namespace flexreduce
