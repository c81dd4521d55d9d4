// Messages between the ranks of one communicator, which are processes of one machine.
#pragma once

#include <nccl.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>

#include "device/streams.h"

namespace emulator {

// Messages keep their order within a channel.
enum class Channel : size_t { kCollectives, kSends, kReceiverReady, kHosts };

// Ends a wait for a message when the communicator is aborted.
struct Aborted {};

}  // namespace emulator

// nccl.h fixes this name. A communicator is never freed, so that a late call cannot crash.
struct ncclComm {
 public:
  // Returns once every rank has made its own with the same `id`.
  ncclComm(std::string id, int size, int rank);

  void put(int peer, emulator::Channel channel, std::string_view message);
  // As in NCCL, this waits for a dead peer until the communicator is aborted.
  std::string take(int peer, emulator::Channel channel);
  // Returns every rank's message.
  std::vector<std::string> exchange(emulator::Channel channel, const std::string& mine);
  void abort();
  bool is_aborted();

  const std::string id;
  const int size, rank, device = emulator::current_device();
  int splits = 0;
  std::atomic<bool> has_connected_rings = false;
  std::atomic<std::shared_ptr<emulator::Point>> last_launch;
  std::atomic<ncclResult_t> error = ncclSuccess;

 private:
  void deliver(int peer, emulator::Channel channel, std::string message);
  void read_from(int peer);

  std::vector<int> sockets_;
  std::mutex mutex_, writing_;
  std::condition_variable arrived_;
  std::map<std::pair<int, emulator::Channel>, std::deque<std::string>> inbox_;
  bool is_aborted_ = false;
};
