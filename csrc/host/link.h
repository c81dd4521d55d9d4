#pragma once

#include <deque>
#include <optional>

#include "host/wait.h"
#include "schedule/bits.h"

namespace flexreduce {

// A connected socket that carries whole frames, and never blocks. A forked child does not keep it
// open, or a data loader's workers would hide their parent's death from its peers.
class Link {
 public:
  struct Frame {
    char tag;
    Bytes payload;
  };

  Link(int descriptor, int peer);
  Link(const Link&) = delete;
  ~Link();

  void send(char tag, const Bytes& payload);
  void flush();
  void receive();

  int descriptor() const { return descriptor_; }
  bool has_unsent() const { return !outbox_.empty(); }

  const int peer;
  std::deque<Frame> frames;
  std::optional<Wait::Clock::time_point> closed_at;
  int error = 0;  // The errno with which it closed, or 0 if the peer closed it in order.

 private:
  int descriptor_;
  Bytes outbox_;
  Bytes inbox_;
};

}  // namespace flexreduce
