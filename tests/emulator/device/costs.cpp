// The figures are round numbers near published ones, and have not been checked against a card.
#include "device/costs.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <string>

namespace emulator {
namespace {

constexpr double kSecondsPerKernel = 2e-6;
constexpr double kMemoryBytesPerSecond = 2.7e12;
constexpr double kOperationsPerSecond = 650e12;
constexpr size_t kMostBytesComputed = 128 << 10;

struct Link {
  double latency, bandwidth, all_reduce_bandwidth;  // Bus bandwidths, as nccl-tests prints them.
};

const Link* link() {
  static const auto& links = *new std::map<std::string, Link>{
      {"nvlink", {30e-6, 360e9, 470e9}},  // NVSwitch also sums, which speeds up a plain all-reduce.
      {"pcie", {40e-6, 20e9, 20e9}},
      {"ethernet", {200e-6, 10e9, 10e9}}};  // 100 Gbit/s.
  static const char* name = std::getenv("EMULATOR_LINK");
  static const Link* chosen = name ? &links.at(name) : nullptr;
  return chosen;
}

}  // namespace

bool is_timing() { return link() != nullptr; }

bool skips(size_t bytes) { return is_timing() && bytes > kMostBytesComputed; }

double kernel_seconds(double bytes, double operations) {
  return kSecondsPerKernel +
         std::max(bytes / kMemoryBytesPerSecond, operations / kOperationsPerSecond);
}

double collective_seconds(double bytes_sent, bool is_plain_sum) {
  return link()->latency +
         bytes_sent / (is_plain_sum ? link()->all_reduce_bandwidth : link()->bandwidth);
}

}  // namespace emulator
