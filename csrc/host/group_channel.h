#pragma once

#include "host/group.h"
#include "schedule/channel.h"

namespace flexreduce {

// Exchanges over the user's group, for hosts that cannot open sockets to each other. On a GPU each
// one synchronises the device. It runs inside `finish`, which has the same place among the
// collectives on every rank.
class GroupChannel final : public Channel {
 public:
  GroupChannel(Ranks ranks, Group group) : Channel(std::move(ranks)), group_(std::move(group)) {}

  bool is_apart_from_group() const override { return false; }

 private:
  Bytes end() override;

  Group group_;
};

}  // namespace flexreduce
