#include "host/link.h"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <mutex>
#include <set>

namespace flexreduce {
namespace {

constexpr size_t kFrameHeader = sizeof(uint32_t) + 1;

struct OpenDescriptors {
  static OpenDescriptors& get() {
    static auto* const instance = [] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); }, close_in_child);
      return new OpenDescriptors;
    }();
    return *instance;
  }

  static void close_in_child() {
    for (int* descriptor : get().all) {
      ::close(*descriptor);
      *descriptor = -1;
    }
    get().mutex.unlock();
  }

  std::mutex mutex;
  std::set<int*> all;
};

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Link::Link(int descriptor, int peer) : peer(peer), descriptor_(descriptor) {
  const std::lock_guard lock(OpenDescriptors::get().mutex);
  OpenDescriptors::get().all.insert(&descriptor_);
}

Link::~Link() {
  const std::lock_guard lock(OpenDescriptors::get().mutex);
  OpenDescriptors::get().all.erase(&descriptor_);
  if (descriptor_ >= 0) ::close(descriptor_);
}

void Link::send(char tag, const Bytes& payload) {
  const auto length = static_cast<uint32_t>(payload.size());
  outbox_.append(reinterpret_cast<const char*>(&length), sizeof length).append(1, tag);
  outbox_ += payload;
  flush();
}

void Link::flush() {
  while (!outbox_.empty()) {
    const ssize_t sent =
        ::send(descriptor_, outbox_.data(), outbox_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && would_block()) return;
    outbox_.erase(0, sent < 0 ? Bytes::npos : sent);  // `receive` reports a broken link.
  }
}

void Link::receive() {
  char chunk[16384];
  for (ssize_t size = sizeof chunk; size == sizeof chunk && !closed_at;) {
    size = ::recv(descriptor_, chunk, sizeof chunk, MSG_DONTWAIT);
    if (size > 0) {
      inbox_.append(chunk, size);
    } else if (size == 0 || !would_block()) {
      error = size < 0 ? errno : 0;
      closed_at = Wait::Clock::now();
    }
  }
  while (inbox_.size() >= kFrameHeader) {
    uint32_t length;
    std::memcpy(&length, inbox_.data(), sizeof length);
    if (inbox_.size() < kFrameHeader + length) break;
    frames.push_back({inbox_[sizeof length], inbox_.substr(kFrameHeader, length)});
    inbox_.erase(0, kFrameHeader + length);
  }
}

}  // namespace flexreduce
