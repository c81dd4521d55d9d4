// Notices that a parameter is updated during a round, as by an optimizer that steps in a hook. Such
// an update has used this rank's own gradient, so the replicas would drift.
#pragma once

#include <ATen/ops/allclose.h>

#include <optional>

#include "gradients/parameter.h"

namespace flexreduce {

class UpdateWatch {
 public:
  void before_accumulating(Parameter& parameter) { version_ = parameter.tensor._version(); }

  // An update through `.data`, or by a fused optimizer, leaves the version alone. So the values are
  // copied too, though only on the parameter's 1st, 2nd, 4th, 8th... accumulation under a hook.
  void before_user_hook(Parameter& parameter) {
    const int64_t count = ++parameter.accumulations_under_hook;
    if ((count & (count - 1)) == 0) values_ = local_shard(parameter.tensor).detach().clone();
  }

  void after_accumulating(Parameter& parameter) {
    has_seen_update_ = has_seen_update_ || has_new_version(parameter);
    const at::Tensor before = std::move(values_);
    // Comparing waits for an accelerator, so there a hook must have cleared the gradient as well.
    if (!before.defined() || (!before.is_cpu() && parameter.grad().defined())) return;
    const at::Tensor after = local_shard(parameter.tensor).detach();
    has_seen_update_ = has_seen_update_ || before.sizes() != after.sizes() ||
                       !at::allclose(before, after, 0, 0, /*equal_nan=*/true);
  }

  bool was_updated_by_own_hook() const { return has_seen_update_; }
  // Since its last accumulation began. An earlier change may be a checkpoint's recomputed forward.
  bool has_new_version(const Parameter& parameter) const {
    return version_ && *version_ != parameter.tensor._version();
  }

 private:
  std::optional<int64_t> version_;
  at::Tensor values_;
  bool has_seen_update_ = false;
};

}  // namespace flexreduce
