#pragma once

#include <csignal>

namespace flexreduce {

// While it lives, any thread can see that SIGINT has arrived. Python's own handler still gets the
// signal, but it acts only once the main thread runs Python again. Only one may live at a time.
class InterruptWatch {
 public:
  InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  ~InterruptWatch();

  static bool has_seen_interrupt();
};

}  // namespace flexreduce
