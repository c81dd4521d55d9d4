#pragma once

#include "schedule/channel.h"
#include "transport/group.h"

namespace flexreduce {

// Exchanges over the user's group, for hosts that cannot open sockets to each other. On a GPU each
// one synchronises the device. It runs inside `finish`, which has the same place among the
// collectives on every rank.
class GroupChannel final : public Channel {
 public:
  GroupChannel(Ranks ranks, Group& group) : Channel(std::move(ranks)), group_(group) {}

  Bytes finish() override;

 private:
  void begin(Topic topic, Bytes mine) override;
  Group& group_;
  Topic topic_ = Topic::kClose;
  Bytes mine_;
};

}  // namespace flexreduce
