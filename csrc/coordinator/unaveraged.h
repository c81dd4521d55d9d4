// Tells `unaveraged.py` what it needs to notice gradients that are applied without a round.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

namespace flexreduce {

class Wrapper;

// A backward that had no round, and was not under `no_sync`, has reached the ids.
void report_local_backward(Wrapper& wrapper, const std::vector<int>& ids);
// The same for a backward under `no_sync`.
void report_no_sync_backward(Wrapper& wrapper, const std::vector<int>& ids);
// It is called without the connection's mutex.
void report_autograd_grad(Wrapper& wrapper, const std::vector<at::Tensor>& inputs);

// The user may reduce such gradients by hand. So from the first call of `elements_reduced_by_user`
// on, the elements in their collectives outside backward are counted.
int64_t elements_reduced_by_user();
void count_user_collective(const c10::OperatorHandle& op, const torch::jit::Stack& stack);

}  // namespace flexreduce
