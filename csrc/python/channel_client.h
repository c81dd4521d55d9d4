// Lets Python code that has no reducer use a connection. Sharded training does.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/connection.h"

namespace flexreduce {

// Its methods are called without the GIL.
class ChannelClient final : public Connection::Client {
 public:
  // `reporter` has the methods `still_waiting(seconds, peer)` and `describe_absent_ranks()`.
  ChannelClient(std::shared_ptr<Connection> connection, GroupPtr group, c10::Device home,
                pybind11::object reporter)
      : connection_(std::move(connection)), reporter_(std::move(reporter)) {
    groups_.emplace_back(std::move(group), home, *connection_);
  }

  ~ChannelClient() override {
    const pybind11::gil_scoped_acquire gil;
    reporter_ = pybind11::object();
  }

  // Another group whose collectives will never complete once a rank is lost.
  void add_group(GroupPtr group) {
    groups_.emplace_back(std::move(group), groups_[0].home(), *connection_);
  }

  Bytes exchange_lines(const Bytes& mine) {
    Bytes merged;
    run([&] { merged = connection_->channel().exchange(Topic::kLines, mine); });
    return merged;
  }

  // Blocks until a collective on the CPU has completed, and meanwhile notices lost ranks.
  void wait_for(c10d::Work& work) {
    run([&] { groups_[0].await(work, c10::kCPU); });
  }

  // Tells the peers why this rank cannot go on, unless the connection has already broken down.
  void give_up(const std::string& reason) {
    try {
      run([&] { throw Fault(Fault::kLost, reason); });
    } catch (const Fault&) {  // The caller raises its own error.
    }
  }

 private:
  void run(c10::function_ref<void()> step) {
    const std::lock_guard lock(connection_->mutex);
    connection_->run(*this, step);
  }

  void still_waiting(double seconds, int peer) override {
    const pybind11::gil_scoped_acquire gil;
    const auto reason =
        reporter_.attr("still_waiting")(seconds, peer).cast<std::optional<std::string>>();
    if (reason) throw Fault(Fault::kLost, *reason);
  }

  std::string describe_absent_ranks() override {
    const pybind11::gil_scoped_acquire gil;
    return reporter_.attr("describe_absent_ranks")().cast<std::string>();
  }

  void abort_group() noexcept override {
    for (Group& group : groups_) group.abort();
  }

  const std::shared_ptr<Connection> connection_;
  pybind11::object reporter_;
  std::vector<Group> groups_;  // The first is the connection's own.
};

}  // namespace flexreduce
