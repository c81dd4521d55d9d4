// Passes the calls of coordinator/sharded.h on to Python objects with the same methods.
#pragma once

#include "coordinator/sharded.h"
#include "python/channel_client.h"

namespace flexreduce {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

class PythonShardedBackward final : public ShardedBackward, public PythonObject {
 public:
  using PythonObject::PythonObject;

  // Python's object for a backward that has one, and otherwise None. It needs the GIL.
  static pybind11::object object_of(const std::shared_ptr<ShardedBackward>& sharded) {
    return sharded ? static_cast<PythonShardedBackward&>(*sharded).object : pybind11::none();
  }

  bool agree_to_overlap(const GroupPtr& group) override {
    return call<bool>("agree_to_overlap", group);
  }
  void close(bool has_failed) override { call("close", has_failed); }
  bool has_raised_on_all_of(const GroupPtr& group) override {
    return call<bool>("has_raised_on_all_of", group);
  }
};

class PythonShardedModels final : public ShardedModels, public PythonObject {
 public:
  using PythonObject::PythonObject;

  Waiter before_collective(const GroupPtr& group, const std::string& name) override {
    const auto client = call<std::shared_ptr<ChannelClient>>("before_collective", group, name);
    return client ? Waiter([client](c10d::Work& work) { client->wait_for(work); }) : nullptr;
  }
  void before_wrapper_waits(const GroupPtr& group) override { call("before_wrapper_waits", group); }
};

// Adds what src/flexreduce/sharded/ calls.
void bind_sharded(pybind11::module_& module);

}  // namespace flexreduce
