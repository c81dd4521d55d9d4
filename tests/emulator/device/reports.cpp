#include "device/reports.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

namespace emulator {
namespace {

// Here and elsewhere, state is never destroyed, because the streams' threads outlive main().
auto& mutex = *new std::mutex;
auto& counters = *new std::map<std::string, int64_t>;
auto& reported = *new std::set<std::string>;

}  // namespace

void count(const std::string& what, int64_t amount) {
  const std::lock_guard lock(mutex);
  counters[what] += amount;
}

void fault(const std::string& text) {
  count("faults");
  const std::lock_guard lock(mutex);
  if (!reported.insert(text).second) return;
  std::fprintf(stderr, "emulator [%d]: %s\n", getpid(), text.c_str());
  if (const char* path = std::getenv("EMULATOR_FAULTS")) {
    const char* test = std::getenv("PYTEST_CURRENT_TEST");
    std::ofstream(path, std::ios::app) << text + (test ? std::string(", in ") + test : "") + "\n";
  }
  if (std::getenv("EMULATOR_ABORT")) std::abort();
}

extern "C" int64_t emulator_count(const char* what) {
  const std::lock_guard lock(mutex);
  return counters[what];
}

}  // namespace emulator
