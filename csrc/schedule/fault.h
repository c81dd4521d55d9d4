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

  Kind kind;
};

}  // namespace flexreduce
