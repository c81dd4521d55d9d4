// How buckets are summed: by the user's comm hook, in shared memory, or by the process group.
#pragma once

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "schedule/schedule.h"
#include "transport/foreign_watch.h"
#include "transport/shared_sum.h"

namespace flexreduce {

struct Route {
  Route(GroupPtr process_group, c10::Device home, Vigil& vigil)
      : group(std::move(process_group), home, vigil) {}

  const char* name() const {
    return hook ? "comm_hook" : shared ? "shared_memory" : "process_group";
  }

  // `capacities` are the user's bucket sizes, or empty to have them suit the transport.
  Policy policy(std::vector<int64_t> capacities, bool is_all_cpu) const;

  Group group;
  ForeignWatch foreign;
  bool is_one_host = false;
  std::unique_ptr<SharedSum> shared;  // Null when there is a hook.
  std::unique_ptr<c10d::CommHookInterface> hook;
};

}  // namespace flexreduce
