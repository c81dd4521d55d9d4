// Predicts which gradients a backward has still to make. A wrong prediction costs only time.
//
// The engine lists the accumulators of the outer graph. A *reentrant* node, such as a reentrant
// checkpoint, runs a backward of its own, whose accumulators are not in that list. It is predicted
// to reach the parameters that its forward read with grad off, which are its *hidden uses*. A
// parameter that an inner backward reaches against that prediction becomes *unpredictable*: from
// then on its bucket waits until every reentrant node has run.
#pragma once

#include <set>
#include <string>

#include "autograd/table_uses.h"

namespace flexreduce {

// What one wrapper has learned from earlier backwards.
struct History {
  void note_reentry(const Node& suspended);

  bool has_seen_graph = false;
  bool has_reentered = false;
  std::set<std::string> reentrant_functions{"CheckpointFunctionBackward"};
  std::set<std::string> known_functions;
  std::vector<bool> is_unpredictable;  // By id.
  // By id, how often the last round accumulated into it, if that opened in an inner backward.
  std::vector<int> inner_accumulations;
  bool are_inner_accumulations_steady = false;  // The round before had the same counts.
};

class Forecast {
 public:
  // Reads the current task's graph. Unless it `trusts_hidden_uses`, all are unpredictable.
  Forecast(Forwards& forwards, const IdsByTensor& ids, History& history, bool trusts_hidden_uses);

  // Each id, once for every time that `note_accumulated` or `finished` will return it.
  const std::vector<int>& awaited() const { return awaited_; }
  // Whether the outer graph gives this parameter a gradient.
  bool has_accumulator(int id) const { return states_[id].outer_accumulations > 0; }
  // The table's accumulator is no longer awaited, and the nodes of its dense part are.
  void split(const TableUses& table);
  // Whether this accumulation was awaited.
  bool note_accumulated(int id);
  // The ids that were waiting for this one of `reentrant_nodes`.
  std::vector<int> finished(size_t reentrant);

  const int task = current_task();
  std::set<Forward*, std::less<>> forwards;         // Those that made the graph.
  std::vector<std::pair<Node*, int>> accumulators;  // With their ids.
  std::vector<Node*> reentrant_nodes;
  std::vector<Node*> lookups;
  // A custom Function that is new here may re-enter, or issue collectives of its own.
  bool has_new_function = false;
  bool has_user_hook = false;  // On any node, where it could read or edit any `.grad`.

 private:
  struct State {
    int outer_accumulations = 0;
    int pending_uses = 0;
    bool has_inner_accumulation = false;
  };

  void read_graph(Forwards& log, const IdsByTensor& ids);
  void attribute_hidden_uses(const Forwards& log);

  History& history_;
  std::vector<State> states_;  // By id.
  std::vector<int> awaited_;
  std::vector<std::vector<int>> used_by_;  // By reentrant node.
  std::vector<int> unpredictable_;
  size_t unfinished_reentrant_nodes_ = 0;
};

}  // namespace flexreduce
