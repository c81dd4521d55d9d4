#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/group.h"

namespace flexreduce {

// The work that only Python can do, when the need for it arises inside a call of C++ or a hook. A
// steady round calls one only if it waits for over 50 ms, or if the module has a buffer hook.
class Callbacks {
 public:
  virtual ~Callbacks() = default;

  // A copy of a wrapper connects when it is first needed, since one rank alone may make it.
  virtual void connect_group() = 0;
  // Returns why the ranks' wrappers do not match, if they do not. Every rank gets the same answer.
  virtual std::optional<std::string> connect_wrapper() = 0;
  // A rank that is in backward takes part, but keeps its values, which its graph may have saved.
  // If `may_have_changed`, all ranks first compare the buffers' shapes.
  virtual void broadcast_buffers(int source, bool is_in_backward, bool may_have_changed) = 0;
  // Waits for the futures that a buffer hook has returned.
  virtual void wait_for_futures() = 0;
  // For each rank of a group, its rank in the wrapper's, or -1. It is empty if torch cannot say.
  virtual std::vector<int> ranks_in_wrapper(const GroupPtr& group) = 0;

  // Returns a reason to give up, if there is one by now.
  virtual std::optional<std::string> still_waiting(int64_t round, double seconds, int peer) = 0;
  // What is known of the ranks that the last wait was for.
  virtual std::string describe_absent_ranks(int64_t round) = 0;

  // Before a call of backward, if a forward has found other parameters in the module than before.
  virtual void confirm_parameters() = 0;
  // These gradients have had no round yet. `unaveraged.py` lists the values of `source`.
  virtual void note_local_gradients(const char* source, const std::vector<at::Tensor>& sample) = 0;

  virtual void warn_newly_averaged(const std::vector<std::string>& parameters) = 0;
  virtual void warn_hook_bypassed(const std::string& parameter) = 0;
  virtual void warn_unused_parameters() = 0;
  virtual void warn_shared_memory_full() = 0;
};

}  // namespace flexreduce
