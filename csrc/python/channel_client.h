// Lets Python code that has no reducer use a connection. Sharded training does.
#pragma once

#include <ATen/record_function.h>

#include "host/connection.h"
#include "python/python_object.h"

namespace flexreduce {

// Its methods are called without the GIL.
class ChannelClient final : public Connection::Client {
 public:
  // `reporter` has the methods `still_waiting(seconds, peer)` and `describe_absent_ranks()`.
  ChannelClient(std::shared_ptr<Connection> connection, GroupPtr group, c10::Device comm_device,
                pybind11::object reporter)
      : connection_(std::move(connection)),
        reporter_(std::move(reporter)),
        group_(std::move(group), comm_device, *connection_) {
    connection_->in_flight.add_group(group_.process_group());
  }

  void begin_tracking(int64_t round) {
    tracking_.emplace(connection_->in_flight, round, group_.comm_device());
  }
  void end_tracking() { tracking_.reset(); }

  // Throws if the groups have been aborted.
  void check_not_aborted() {
    if (connection_->in_flight.abort_reason()) run([] {});
  }

  Bytes exchange_lines(const Bytes& mine) {
    RECORD_USER_SCOPE("flexreduce::ask_peers");
    Bytes merged;
    run([&] { merged = connection_->channel().exchange(Topic::kLines, mine); });
    return merged;
  }

  // Blocks until a collective on the CPU has completed, and meanwhile notices lost ranks.
  void wait_for(c10d::Work& work) {
    run([&] { group_.await(work, c10::kCPU); });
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
    const auto reason = reporter_.call<std::optional<std::string>>("still_waiting", seconds, peer);
    if (reason) throw Fault(Fault::kLost, *reason);
  }

  std::string describe_absent_ranks() override {
    return reporter_.call<std::string>("describe_absent_ranks");
  }

  const std::shared_ptr<Connection> connection_;
  const PythonObject reporter_;
  Group group_;
  std::optional<CollectivesInFlight::Tracking> tracking_;
};

}  // namespace flexreduce
