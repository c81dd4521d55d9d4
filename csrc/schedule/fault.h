#pragma once

#include <stdexcept>
#include <string>

namespace flexreduce {

// An error for the user. Each kind has its own Python type.
struct Fault : std::runtime_error {
  enum Kind : char {
    kRefused = 'r',       // The program asked for what cannot be done. The ranks stay in step.
    kPeerBackward = 'b',  // A backward raised. The ranks stay in step.
    kLost = 'l',          // The ranks are out of step for good.
  };

  Fault(Kind kind, const std::string& message) : std::runtime_error(message), kind(kind) {}

  static Fault backward_raised(const std::string& rank) {
    return {kPeerBackward, "backward raised on " + rank +
                               ", so this step's gradients are incomplete. Call zero_grad() on "
                               "every rank, then repeat or skip the step"};
  }

  static Fault collective_left_unmatched(const std::string& rank) {
    return {kLost, "backward raised on " + rank +
                       " before one of the model's own collectives, which other ranks have issued "
                       "and cannot take back. Restart the job from its last checkpoint"};
  }

  static Fault rank_gone(const std::string& rank, const std::string& how) {
    return {kLost, rank + " is gone: " + how +
                       ". Its own log says why. If it ran out of batches first, train inside "
                       "`with model.join():`"};
  }

  Kind kind;
};

}  // namespace flexreduce
