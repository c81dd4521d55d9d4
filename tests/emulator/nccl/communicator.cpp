#include "nccl/communicator.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <system_error>
#include <thread>

using emulator::Channel;

namespace {

struct Header {
  Channel channel;
  size_t bytes;
};

bool read_all(int socket, void* into, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(recv(socket, static_cast<char*>(into) + done, bytes - done, 0));
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

// What is sent to a dead peer is dropped.
void write_all(int socket, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t put = TEMP_FAILURE_RETRY(
        send(socket, static_cast<const char*>(from) + done, bytes - done, MSG_NOSIGNAL));
    if (put < 0) return;
    done += put;
  }
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// `call` is bind or connect. The address is in the abstract namespace, so it leaves no file.
bool at_address(decltype(&connect) call, int socket, const std::string& id, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "emulated-nccl-%zx-%d",
                std::hash<std::string>{}(id), rank);
  return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

ncclComm::ncclComm(std::string unique_id, int size, int rank)
    : id(std::move(unique_id)), size(size), rank(rank), sockets_(size, -1) {
  const int listener = new_socket();
  if (!at_address(bind, listener, id, rank) || listen(listener, size) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  for (int peer = 0; peer < rank; ++peer) {
    sockets_[peer] = new_socket();
    while (!at_address(connect, sockets_[peer], id, peer)) usleep(2000);
    write_all(sockets_[peer], &rank, sizeof rank);
  }
  for (int waiting = size - rank - 1; waiting > 0;) {
    const int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (link < 0 || !read_all(link, &peer, sizeof peer)) continue;
    sockets_[peer] = link;
    --waiting;
  }
  close(listener);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) std::thread(&ncclComm::read_from, this, peer).detach();
  }
}

void ncclComm::put(int peer, Channel channel, std::string_view message) {
  if (peer == rank) return deliver(peer, channel, std::string(message));
  const std::lock_guard lock(writing_);
  const Header header{channel, message.size()};
  write_all(sockets_[peer], &header, sizeof header);
  write_all(sockets_[peer], message.data(), message.size());
}

std::string ncclComm::take(int peer, Channel channel) {
  std::unique_lock lock(mutex_);
  auto& queue = inbox_[{peer, channel}];
  arrived_.wait(lock, [&] { return is_aborted_ || !queue.empty(); });
  if (is_aborted_) throw emulator::Aborted{};
  std::string message = std::move(queue.front());
  queue.pop_front();
  return message;
}

std::vector<std::string> ncclComm::exchange(Channel channel, const std::string& mine) {
  std::vector<std::string> all;
  for (int peer = 0; peer < size; ++peer) put(peer, channel, mine);
  for (int peer = 0; peer < size; ++peer) all.push_back(take(peer, channel));
  return all;
}

void ncclComm::abort() {
  const std::lock_guard lock(mutex_);
  is_aborted_ = true;
  for (int link : sockets_) shutdown(link, SHUT_RDWR);
  arrived_.notify_all();
}

bool ncclComm::is_aborted() {
  const std::lock_guard lock(mutex_);
  return is_aborted_;
}

void ncclComm::deliver(int peer, Channel channel, std::string message) {
  const std::lock_guard lock(mutex_);
  inbox_[{peer, channel}].push_back(std::move(message));
  arrived_.notify_all();
}

void ncclComm::read_from(int peer) {
  for (Header header; read_all(sockets_[peer], &header, sizeof header);) {
    std::string message(header.bytes, 0);
    if (read_all(sockets_[peer], message.data(), message.size()))
      deliver(peer, header.channel, std::move(message));
  }
}
