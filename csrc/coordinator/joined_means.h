// Inside `Join`, keeps a gradient that is averaged twice in one step from shrinking twice.
//
// Averaging a mean again changes nothing, unless ranks that have joined bring zeros to the second
// round and count in its divisor. So the mean is first multiplied by a *factor*: the divisor over
// the number of active ranks.
#pragma once

#include <map>

#include "gradients/registry.h"
#include "weak_tensor.h"

namespace flexreduce {

class JoinedMeans {
 public:
  // A round has given this mean to a parameter that another wrapper has too.
  void note_shared(const at::Tensor& mean);
  void forget_shared() { shared_.clear(); }
  // For that other wrapper's round. A mean that was changed in between is not scaled.
  static void scale_shared(const std::vector<const JoinedMeans*>& others, Registry& registry,
                           double factor);

  // A backward that may prove to be auxiliary is about to add to this parameter's gradient.
  void copy_before_accumulating(int id, const at::Tensor& gradient);
  void forget_copies() { copies_.clear(); }
  // For that backward's round. It scales what the gradients held before the backward.
  void scale_earlier_parts(Registry& registry, double factor) const;

 private:
  std::vector<std::pair<WeakTensor, int64_t>> shared_;  // With their versions.
  std::map<int, at::Tensor> copies_;                    // By id. None is an undefined tensor.
};

}  // namespace flexreduce
