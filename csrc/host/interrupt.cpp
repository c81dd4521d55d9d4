#include "host/interrupt.h"

#include <atomic>

namespace flexreduce {
namespace {

struct sigaction earlier_action;
std::atomic<bool> is_interrupted{false};

void note_interrupt(int number, siginfo_t* details, void* context) {
  if (earlier_action.sa_flags & SA_SIGINFO) {
    earlier_action.sa_sigaction(number, details, context);
  } else {
    earlier_action.sa_handler(number);
  }
  is_interrupted = true;
}

}  // namespace

InterruptWatch::InterruptWatch() {
  sigaction(SIGINT, nullptr, &earlier_action);
  if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) return;
  struct sigaction ours = earlier_action;
  ours.sa_sigaction = note_interrupt;
  ours.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &ours, nullptr);
}

InterruptWatch::~InterruptWatch() {
  struct sigaction current;
  sigaction(SIGINT, nullptr, &current);
  // A handler that a hook installed during backward is left in place.
  if (current.sa_sigaction == note_interrupt) sigaction(SIGINT, &earlier_action, nullptr);
  is_interrupted = false;
}

bool InterruptWatch::has_seen_interrupt() { return is_interrupted; }

}  // namespace flexreduce
