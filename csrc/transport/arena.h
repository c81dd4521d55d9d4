#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace flexreduce {

// One sparse file with no name, which every rank of a host maps whole. Each rank allocates from its
// own equal region, and a place is known to all by its offset. Only allocated pages take memory.
class Arena : public std::enable_shared_from_this<Arena> {
 public:
  // Takes ownership of the descriptor. Throws std::system_error if it cannot be mapped.
  Arena(int descriptor, int rank, int world);
  Arena(const Arena&) = delete;
  ~Arena();

  // Zeroed memory that goes back when its last owner lets go, or null if there is no room.
  // The first block is at the start of the region.
  std::shared_ptr<char> allocate(int64_t bytes);

  // Maps allocated pages in one go. Otherwise each faults in the first step that uses it.
  void prefault(char* start, int64_t bytes) const;

  char* at(int64_t offset) const { return base_ + offset; }
  bool contains(const char* address) const {
    return base_ <= address && address < base_ + total_bytes_;
  }
  int64_t offset_of(const char* address) const { return address - base_; }
  char* region(int rank) const { return base_ + rank * region_bytes_; }

 private:
  void release(int64_t offset);

  const int descriptor_;
  const pid_t owner_;
  int64_t total_bytes_;
  int64_t region_bytes_;
  int64_t region_start_;
  char* base_;
  std::mutex mutex_;
  std::map<int64_t, int64_t> blocks_;  // Offset to size.
};

}  // namespace flexreduce
