#pragma once

#include "transport/group.h"

namespace flexreduce {

// Notices collectives that are not ours, by the sequence numbers of the process's groups. Other
// groups count too, because NCCL needs one order across all communicators.
class ForeignWatch {
 public:
  // The first of `groups` carries the gradients.
  void watch(const std::vector<GroupPtr>& groups);

  // False if the gradients' own backend keeps no count.
  bool can_see() const { return can_see_; }

  void restart() {
    has_seen_ = false;
    expected_ = total();
  }
  bool has_seen() { return has_seen_ = has_seen_ || total() != expected_; }

  template <class Issue>
  void as_ours(Issue&& issue) {
    has_seen();
    issue();
    expected_ = total();
  }

 private:
  uint64_t total() const;

  std::vector<c10::weak_intrusive_ptr<c10d::Backend>> backends_;
  bool can_see_ = false;
  bool has_seen_ = false;
  uint64_t expected_ = 0;
};

}  // namespace flexreduce
