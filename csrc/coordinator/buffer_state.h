// When a module's buffers, such as BatchNorm's statistics, are to be broadcast.
#pragma once

namespace flexreduce {

struct BufferState {
  // They are due from a round until their next broadcast, unless some rank's last forward before
  // that round did not want them. So this is the same on every rank.
  bool are_due = false;
  bool are_wanted = false;        // By this rank's last forward.
  bool has_hook_futures = false;  // A buffer hook has left work to wait for after the round.
};

}  // namespace flexreduce
