#pragma once

#include <cstddef>

namespace emulator {

constexpr size_t kCardBytes = size_t{80} << 30;

// The runtime makes a device's context on first use, and makes it current in the calling thread.
void use_context(int device);
bool has_current_context();

}  // namespace emulator
