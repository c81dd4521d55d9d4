#include "transport/foreign_watch.h"

namespace flexreduce {

void ForeignWatch::watch(const std::vector<GroupPtr>& groups) {
  backends_.clear();
  can_see_ = !groups.front()->getDeviceTypes().empty();
  for (const GroupPtr& group : groups) {
    for (c10::Device device : group->getDeviceTypes()) {
      try {
        const auto backend = group->getBackend(device.type());
        backend->getSequenceNumberForGroup();
        backends_.emplace_back(backend);
      } catch (const c10::Error&) {
        can_see_ = can_see_ && group != groups.front();
      }
    }
  }
}

uint64_t ForeignWatch::total() const {
  uint64_t sum = 0;
  for (const auto& weak : backends_) {
    if (const auto backend = weak.lock()) sum += backend->getSequenceNumberForGroup();
  }
  return sum;
}

}  // namespace flexreduce
