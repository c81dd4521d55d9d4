// What the C++ tests share: a check that ends the program, and ranks as threads.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "host/wait.h"

#define EXPECT(condition) \
  ((condition) ? void() : flexreduce::fail_check(#condition, __FILE__, __LINE__))

namespace flexreduce {

[[noreturn]] inline void fail_check(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
  std::_Exit(1);
}

struct FailOnLongWait final : WaitMonitor {
  void still_waiting(double seconds, int) override { EXPECT(seconds < 120); }
};

template <class Body>
void run_ranks(int world, Body body) {
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < world; ++rank) ranks.emplace_back(body, rank);
  for (std::thread& rank : ranks) rank.join();
}

}  // namespace flexreduce
