// A happens-before checker for a device with streams.
//
// Work runs at once on the host, so values are always right. What is checked is whether the events
// that were recorded would have ordered it on a real device. Each stream has a vector clock: how
// far it is known to be behind no stream. Memory follows the rules of CUDA's caching allocator.
//
// Work takes no time, unless a test makes a stream `spend` some. A clock's last entry is the time
// at which its work is done, so waits pass that on as they do the rest.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace sim {

constexpr int kDevices = 2;
constexpr int kStreamsPerDevice = 16;
using Clock = std::array<int64_t, kDevices * kStreamsPerDevice + 1>;

inline int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

inline void advance(Clock& clock, const Clock& other) {
  for (size_t at = 0; at < clock.size(); ++at) clock[at] = std::max(clock[at], other[at]);
}

class Timeline {
 public:
  enum Use {
    kRead,
    kWrite,
    kInspect
  };  // An inspection is the test's own read, and leaves no trace.

  Clock record(int stream) {
    const std::lock_guard lock(mutex_);
    clocks_[stream].back() = std::max(clocks_[stream].back(), now());
    return clocks_[stream];
  }

  void spend(int stream, int64_t nanoseconds) {
    Clock later = record(stream);
    later.back() += nanoseconds;
    wait(stream, later);
  }

  void wait(int stream, const Clock& event) {
    const std::lock_guard lock(mutex_);
    advance(clocks_[stream], event);
  }

  // The host waits, so all that it enqueues later comes after.
  void block_host(const Clock& event) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(event.back() - now()));
    const std::lock_guard lock(mutex_);
    for (Clock& clock : clocks_) advance(clock, event);
    ++host_waits_;
  }

  void* allocate(size_t bytes, int stream) {
    const std::lock_guard lock(mutex_);
    for (const Access& access : std::exchange(unordered_when_freed_[stream], {})) {
      if (access.time > clocks_[stream][access.stream]) report("reused", stream, access);
    }
    char* const start = static_cast<char*>(std::malloc(bytes + 1));
    blocks_[start] = {stream, {}, {}};
    return start;
  }

  void keep_for(void* start, int stream) {
    const std::lock_guard lock(mutex_);
    blocks_.at(static_cast<char*>(start)).recorded.insert(stream);
  }

  // The block may now be reused on its own stream, once the recorded streams have got this far.
  void release(void* start) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.extract(static_cast<char*>(start));
    Clock reuse = clocks_[block.mapped().stream];
    for (int stream : block.mapped().recorded) advance(reuse, clocks_[stream]);
    for (const Access& access : block.mapped().accesses) {
      if (access.time <= reuse[access.stream]) continue;
      if (allows_order_after_freeing_) {
        unordered_when_freed_[block.mapped().stream].push_back(access);
      } else {
        report("freed", block.mapped().stream, access);
      }
    }
    std::free(start);
  }

  // FSDP2 frees some memory first, and orders its stream only before that next allocates.
  void allow_order_after_freeing() { allows_order_after_freeing_ = true; }

  void access(const void* memory, size_t bytes, int stream, Use use) {
    if (bytes == 0) return;
    const std::lock_guard lock(mutex_);
    const char* const start = static_cast<const char*>(memory);
    std::vector<Access>& accesses = std::prev(blocks_.upper_bound(start))->second.accesses;
    for (const Access& earlier : accesses) {
      const bool overlaps = earlier.start < start + bytes && start < earlier.end;
      const bool conflicts = overlaps && (use == kWrite || earlier.use == kWrite);
      if (conflicts && earlier.time > clocks_[stream][earlier.stream]) {
        report(use == kWrite ? "written" : "read", stream, earlier);
      }
    }
    if (use == kInspect) return;
    accesses.push_back({start, start + bytes, stream, ++clocks_[stream][stream], use});
  }

  std::set<std::string> races() {
    const std::lock_guard lock(mutex_);
    return races_;
  }

  int64_t host_waits() {
    const std::lock_guard lock(mutex_);
    return host_waits_;
  }

 private:
  struct Access {
    const char* start;
    const char* end;
    int stream;
    int64_t time;
    Use use;
  };
  struct Block {
    int stream;
    std::set<int> recorded;
    std::vector<Access> accesses;
  };

  void report(const std::string& what, int stream, const Access& earlier) {
    races_.insert(what + " on stream " + std::to_string(stream) + " while stream " +
                  std::to_string(earlier.stream) + (earlier.use == kWrite ? " writes" : " reads"));
  }

  std::mutex mutex_;
  std::array<Clock, kDevices * kStreamsPerDevice> clocks_{};
  std::map<const char*, Block> blocks_;
  std::map<int, std::vector<Access>> unordered_when_freed_;  // By the stream that may reuse it.
  bool allows_order_after_freeing_ = false;
  std::set<std::string> races_;
  int64_t host_waits_ = 0;
};

inline Timeline& timeline = *new Timeline;

}  // namespace sim
