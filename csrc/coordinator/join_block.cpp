#include "coordinator/join_block.h"

#include <set>

#include "coordinator/wrapper.h"

namespace flexreduce {

void JoinBlock::open_round(RoundKind kind) {
  // The round may start only at its close, by when autograd has added to these.
  means_at_open_ = means_of_other_wrappers();
  for (auto& [id, mean] : means_at_open_) mean = mean.detach().clone();
  const bool is_second_backward = kind == RoundKind::kRepeat || kind == RoundKind::kAuxiliary;
  if (!is_second_backward || !has_joined_ranks() || !has_other_joinables_) return;
  const Ranks& ranks = wrapper_.connection->ranks;
  throw Fault(Fault::kRefused,
              ranks.my_name() + " ran a second backward after one forward, which " +
                  ranks.name_of(joined_ranks_.first()) +
                  " cannot follow: it has joined, and the Join has a joinable that is not a "
                  "FlexDDP. Run a forward for each backward, or add the losses");
}

int JoinBlock::start_round(const TurnRequest& merged) {
  joined_ranks_ = merged.joined_ranks;
  const int size = wrapper_.connection->ranks.size();
  const int active_ranks = size - joined_ranks_.count();
  const int divisor = divides_by_active_ranks_ ? active_ranks : size;
  // A comm hook divides by the size of the group, whatever the divisor.
  const int divided_by = wrapper_.has_comm_hook() ? size : divisor;
  if (divided_by == active_ranks || wrapper_.reducer.round()->kind() == RoundKind::kJoined) {
    return divisor;
  }
  const at::NoGradGuard no_grad;
  const double factor = static_cast<double>(divided_by) / active_ranks;
  // A rank that calls sync_gradients() in place of an auxiliary backward holds the same means.
  if (merged.auxiliary_rounds[wrapper_.reducer.number_in_group()]) {
    scale_what_came_before_backward(factor);
  } else {
    scale_means_of_other_wrappers(factor);
  }
  return divisor;
}

void JoinBlock::note_shared_means() {
  means_at_open_.clear();
  shared_means_.clear();
  if (!has_joined_ranks()) return;
  for (const auto& other : wrappers_on(*wrapper_.connection)) {
    if (other.get() == &wrapper_) continue;
    for (Parameter& parameter : wrapper_.reducer.registry().all()) {
      const at::Tensor& mean = parameter.whole_grad();
      if (mean.defined() && other->tracks(parameter.tensor)) {
        shared_means_.emplace_back(mean.getIntrusivePtr(), mean._version());
      }
    }
  }
}

// By id, the gradients that nothing has changed since another wrapper's round.
std::map<int, at::Tensor> JoinBlock::means_of_other_wrappers() const {
  std::set<std::pair<const c10::TensorImpl*, int64_t>> means;
  for (const auto& other : wrappers_on(*wrapper_.connection)) {
    if (other.get() == &wrapper_ || !other->join) continue;
    for (const auto& [mean, version] : other->join->shared_means_) {
      means.emplace(mean._unsafe_get_target(), version);
    }
  }
  std::map<int, at::Tensor> found;
  int id = 0;
  for (Parameter& parameter : wrapper_.reducer.registry().all()) {
    const at::Tensor& gradient = parameter.whole_grad();
    if (gradient.defined() && means.count({gradient.unsafeGetTensorImpl(), gradient._version()})) {
      found[id] = gradient;
    }
    ++id;
  }
  return found;
}

void JoinBlock::scale_means_of_other_wrappers(double factor) {
  for (const auto& [id, mean] : means_of_other_wrappers()) {
    mean.mul_(factor);
    means_at_open_.erase(id);
  }
  for (const auto& [id, mean] : means_at_open_) {
    const at::Tensor& gradient = wrapper_.reducer.registry().all()[id].whole_grad();
    if (gradient.defined()) gradient.add_(mean, factor - 1);
  }
}

void JoinBlock::copy_before_accumulating(int id, const at::Tensor& gradient) {
  if (!copies_.count(id)) copies_[id] = gradient.defined() ? gradient.detach().clone() : gradient;
}

void JoinBlock::scale_what_came_before_backward(double factor) {
  int id = 0;
  for (Parameter& parameter : wrapper_.reducer.registry().all()) {
    const auto copy = copies_.find(id++);
    const at::Tensor& gradient = parameter.whole_grad();
    if (!gradient.defined()) continue;
    if (copy == copies_.end()) {
      gradient.mul_(factor);
    } else if (copy->second.defined()) {
      gradient.add_(copy->second, factor - 1);
    }
  }
}

}  // namespace flexreduce
