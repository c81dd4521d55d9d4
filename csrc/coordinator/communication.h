// Tells a wrapper's round of the model's own communication, and which of its ranks take part.
#pragma once

#include "reducer.h"

namespace flexreduce {

// A call of a c10d operator that is the model's own.
struct Communication {
  enum Kind { kCollective, kSend, kReceive };

  GroupPtr group;
  Kind kind;
  std::optional<int> peer;  // In the group. It is empty for a collective, and for any source.
};

// Its methods are called with the connection's mutex held.
class CommunicationReporter {
 public:
  CommunicationReporter(Reducer& reducer, Callbacks& callbacks)
      : reducer_(reducer), callbacks_(callbacks) {}

  void report(const Communication& communication);

 private:
  struct KnownGroup {
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // So that its address is not used again.
    // By rank in that group: the rank in the wrapper's, or -1. It is empty if torch cannot say.
    std::vector<int> wrapper_ranks;
    Subgroup subgroup;
  };

  const KnownGroup& look_up(const GroupPtr& group);

  Reducer& reducer_;
  Callbacks& callbacks_;
  std::map<const c10d::ProcessGroup*, KnownGroup> known_;
};

}  // namespace flexreduce
