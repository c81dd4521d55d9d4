// Passes the calls of coordinator/sharded.h on to Python objects with the same methods.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "coordinator/sharded.h"
#include "python/channel_client.h"

namespace flexreduce {

using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

class PythonShardedBackward final : public ShardedBackward {
 public:
  explicit PythonShardedBackward(pybind11::object object) : object(std::move(object)) {}

  ~PythonShardedBackward() override {
    const pybind11::gil_scoped_acquire gil;
    object = pybind11::object();
  }

  // Python's object for a backward that has one, and otherwise None. It needs the GIL.
  static pybind11::object object_of(const std::shared_ptr<ShardedBackward>& sharded) {
    return sharded ? static_cast<PythonShardedBackward&>(*sharded).object : pybind11::none();
  }

  bool agree_to_overlap(const GroupPtr& group) override {
    const pybind11::gil_scoped_acquire gil;
    return object.attr("agree_to_overlap")(group).cast<bool>();
  }

  void close(bool has_failed) override {
    const pybind11::gil_scoped_acquire gil;
    object.attr("close")(has_failed);
  }

  bool has_raised_on_all_of(const GroupPtr& group) override {
    const pybind11::gil_scoped_acquire gil;
    return object.attr("has_raised_on_all_of")(group).cast<bool>();
  }

  pybind11::object object;
};

class PythonShardedModels final : public ShardedModels {
 public:
  explicit PythonShardedModels(pybind11::object object) : object(std::move(object)) {}

  Waiter before_collective(const GroupPtr& group, const std::string& name) override {
    const pybind11::gil_scoped_acquire gil;
    const auto client =
        object.attr("before_collective")(group, name).cast<std::shared_ptr<ChannelClient>>();
    return client ? Waiter([client](c10d::Work& work) { client->wait_for(work); }) : nullptr;
  }

  void before_wrapper_waits(const GroupPtr& group) override {
    const pybind11::gil_scoped_acquire gil;
    object.attr("before_wrapper_waits")(group);
  }

  const pybind11::object object;
};

// Adds what src/flexreduce/sharded/ calls.
void bind_sharded(pybind11::module_& module);

}  // namespace flexreduce
