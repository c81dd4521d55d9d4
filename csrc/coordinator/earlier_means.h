// Keeps a comm hook from being applied twice to one gradient. An auxiliary round gives the hook
// every bucket again, and a hook that sums or compresses would change the main round's results.
#pragma once

#include <map>

#include "gradients/registry.h"

namespace flexreduce {

class EarlierMeans {
 public:
  EarlierMeans() = default;  // For a rank that has joined, whose gradients take no part.

  // Copies the gradients that nothing has changed since a round gave them their values.
  explicit EarlierMeans(Registry& registry) {
    for (int index = 0; index < registry.size(); ++index) {
      Parameter& parameter = registry[index];
      if (parameter.is_grad_a_mean()) {
        copies_[index] = parameter.grad().detach().clone();
      } else {
        others_.set(index);
      }
    }
  }

  // Puts back those that every rank has copied. It is an exchange.
  void restore(Registry& registry, Channel& channel) const {
    const Bits changed(channel.exchange(Topic::kDetail, others_.bytes()));
    const at::NoGradGuard no_grad;
    for (const auto& [index, copy] : copies_) {
      if (changed[index]) continue;
      registry[index].grad().copy_(copy);
      registry[index].note_grad_is_mean();
    }
  }

 private:
  std::map<int, at::Tensor> copies_;  // By index.
  Bits others_;
};

}  // namespace flexreduce
