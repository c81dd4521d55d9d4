#include "coordinator/communication.h"

#include <c10/util/hash.h>

namespace flexreduce {

const CommunicationReporter::KnownGroup& CommunicationReporter::look_up(const GroupPtr& group) {
  if (const auto found = known_.find(group.get()); found != known_.end()) return found->second;
  const std::vector<int> ranks = callbacks_.ranks_in_wrapper(group);
  std::vector<int> members;
  std::copy_if(ranks.begin(), ranks.end(), std::back_inserter(members),
               [](int rank) { return rank >= 0; });
  std::sort(members.begin(), members.end());
  const Subgroup subgroup{static_cast<int>(members.size()),
                          !members.empty() && members.front() == reducer_.group().rank(),
                          c10::get_hash(members)};
  const c10::weak_intrusive_ptr<c10d::ProcessGroup> weak(group);
  return known_.emplace(group.get(), KnownGroup{weak, ranks, subgroup}).first->second;
}

void CommunicationReporter::report(const Communication& communication) {
  const Group& own = reducer_.group();
  const KnownGroup& known = look_up(communication.group);
  if (known.wrapper_ranks.empty()) return reducer_.before_other_communication();
  if (communication.kind != Communication::kCollective) {
    // A peer outside the wrapper, as in a pipeline, has a clock of its own.
    const int peer = communication.peer ? known.wrapper_ranks.at(*communication.peer) : -1;
    if (peer < 0) return reducer_.before_other_communication();
    const bool sends = communication.kind == Communication::kSend;
    const size_t key = sends ? c10::get_hash(own.rank(), peer) : c10::get_hash(peer, own.rank());
    return reducer_.before_send_or_receive({2, sends, key});
  }
  if (known.subgroup.size == own.size()) return reducer_.before_collective();
  reducer_.before_subgroup_collective(known.subgroup);
  // If the ranks' times differed, this collective would be matched with a bucket of experts.
  if (own.sums_experts_on(*communication.group)) reducer_.before_other_communication();
}

}  // namespace flexreduce
