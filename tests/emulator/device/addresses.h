// Where a card's memory is. A device address is never mapped, so host code that reads one crashes,
// as it would with a real card. Its bytes are kept at a fixed distance from it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

constexpr int kMostDevices = 16;
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 45;
constexpr uintptr_t kAddressesPerDevice = uintptr_t{1} << 38;
constexpr uintptr_t kAllAddresses = kMostDevices * kAddressesPerDevice;

inline bool on_device(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - kFirstAddress < kAllAddresses;
}

inline int device_of(const void* address) {
  return (reinterpret_cast<uintptr_t>(address) - kFirstAddress) / kAddressesPerDevice;
}

// Where the emulator itself finds the bytes of a device address or of a host address.
inline char* readable(const void* address) {
  return static_cast<char*>(const_cast<void*>(address)) + (on_device(address) ? kAllAddresses : 0);
}

// Memory that one launch reads or writes.
struct Access {
  const void* begin = nullptr;
  size_t bytes = 0;
  bool writes = false;
};

}  // namespace emulator
