// Faults, which fail the run, and counters, which tests and benchmarks read.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

void count(const std::string& what, int64_t amount = 1);

// Counts the fault, and reports each text once in a process.
void fault(const std::string& text);

}  // namespace emulator
