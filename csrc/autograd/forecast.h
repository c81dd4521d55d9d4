// Predicts which gradients a backward has still to make. A wrong prediction costs only time.
//
// The engine lists the accumulators of the outer graph. An *opaque* node, such as a reentrant
// checkpoint, runs a backward of its own, whose accumulators are not in that list. It is *tied* to
// the parameters that its forward read. A parameter that an inner backward reached without a tie
// is *wary*: next time it waits for every opaque node.
#pragma once

#include <set>
#include <string>

#include "autograd/forwards.h"

namespace flexreduce {

// What one wrapper has learned from earlier backwards.
struct History {
  void note_reentry(const Node& suspended);

  bool has_reentered = false;
  std::set<std::string> opaque_functions{"CheckpointFunctionBackward"};
  std::set<std::string> known_functions;
  std::vector<bool> wary;  // By id.
};

class Forecast {
 public:
  // Surveys the current task. With `all_are_wary`, ties are not trusted to be complete.
  Forecast(Forwards& forwards, const IdsByTensor& ids, History& history, bool all_are_wary);

  // Each id, once for every time that `marked` or `finished` will return it.
  const std::vector<int>& awaited() const { return awaited_; }
  // Whether this mark was awaited.
  bool marked(int id);
  // The ids that were waiting for this one of `opaque_nodes`.
  std::vector<int> finished(size_t opaque);

  const int task = current_task();
  std::vector<Forward*> forwards;                   // Those that made the graph.
  std::vector<std::pair<Node*, int>> accumulators;  // With their ids.
  std::vector<Node*> opaque_nodes;
  // A custom Function that is new here may re-enter, or issue collectives of its own.
  bool has_new_function = false;

 private:
  struct State {
    int outer_marks = 0;
    int ties = 0;
    bool has_inner_mark = false;
  };

  void survey(Forwards& log, const IdsByTensor& ids);
  void tie();

  History& history_;
  std::vector<State> states_;  // By id.
  std::vector<int> awaited_;
  std::vector<std::vector<int>> tied_;  // By opaque node.
  std::vector<int> wary_;
  size_t unfinished_opaque_ = 0;
};

}  // namespace flexreduce
