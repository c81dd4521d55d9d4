// The model of time: an H100, and the link that EMULATOR_LINK names.
#pragma once

#include <cstddef>

namespace emulator {

constexpr double kHostSecondsPerLaunch = 10e-6;

// Whether events measure modelled time.
bool is_timing();

// Whether work on so many bytes is only timed, and not done.
bool skips(size_t bytes);

// `operations` count as in bf16.
double kernel_seconds(double bytes, double operations = 0);
double collective_seconds(double bytes_sent, bool is_plain_sum);

}  // namespace emulator
