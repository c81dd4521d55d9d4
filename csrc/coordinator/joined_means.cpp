#include "coordinator/joined_means.h"

#include <set>

namespace flexreduce {

void JoinedMeans::note_shared(const at::Tensor& mean) {
  shared_.emplace_back(mean.getIntrusivePtr(), mean._version());
}

void JoinedMeans::scale_shared(const std::vector<const JoinedMeans*>& others, Registry& registry,
                               double factor) {
  std::set<std::pair<const c10::TensorImpl*, int64_t>> means;
  for (const JoinedMeans* other : others) {
    for (const auto& [mean, version] : other->shared_) {
      means.emplace(mean._unsafe_get_target(), version);
    }
  }
  if (means.empty()) return;
  const at::NoGradGuard no_grad;
  // All are found first, since gradients in one flat buffer share their version counter.
  std::vector<at::Tensor> untouched;
  for (Parameter& parameter : registry.all()) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined() && means.count({gradient.unsafeGetTensorImpl(), gradient._version()})) {
      untouched.push_back(gradient);
    }
  }
  for (const at::Tensor& gradient : untouched) gradient.mul_(factor);
}

void JoinedMeans::copy_before_accumulating(int id, const at::Tensor& gradient) {
  if (!copies_.count(id)) copies_[id] = gradient.defined() ? gradient.detach().clone() : gradient;
}

void JoinedMeans::scale_earlier_parts(Registry& registry, double factor) const {
  const at::NoGradGuard no_grad;
  for (int id = 0; id < static_cast<int>(registry.all().size()); ++id) {
    const at::Tensor& gradient = registry.all()[id].grad();
    if (!gradient.defined()) continue;
    const auto copy = copies_.find(id);
    if (copy == copies_.end()) {
      gradient.mul_(factor);
    } else if (copy->second.defined()) {
      gradient.add_(copy->second, factor - 1);
    }
  }
}

}  // namespace flexreduce
