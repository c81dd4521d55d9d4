// One call of one of ATen's CUDA kernels, which the kernel for the CPU serves on the same bytes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGuard.h>

#include <set>

#include "device/capture.h"
#include "device/costs.h"
#include "device/reports.h"
#include "kernels/aliases.h"

namespace emulator {

// A real kernel calls nothing that autograd, autocast or a Python mode could see.
inline c10::impl::ExcludeDispatchKeyGuard hide_calls() {
  const c10::DispatchKeySet kept =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect) |
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect);
  return c10::impl::ExcludeDispatchKeyGuard(c10::DispatchKeySet(c10::DispatchKeySet::FULL) - kept);
}

class OperatorCall {
 public:
  // Checks the arguments as a CUDA kernel would.
  OperatorCall(const c10::OperatorHandle& op, c10::Stack arguments)
      : op_(op),
        name_(op.schema().name().substr(std::strlen("aten::"))),
        arguments_(std::move(arguments)) {
    bool has_cpu_tensor = false;
    for (c10::IValue& value : arguments_) {
      replace_tensors(value, [&](const at::Tensor& tensor) {
        has_cpu_tensor |= !tensor.is_cuda() && tensor.dim() > 0;
        has_sparse_tensor_ |= tensor.is_sparse();
        has_large_tensor_ |= skips(tensor.numel() * tensor.itemsize());
        if (tensor.is_cuda()) use_device(tensor.device());
        return tensor;
      });
      if (value.isDevice() && value.toDevice().is_cuda())
        device_ = std::exchange(value, at::Device(at::kCPU)).toDevice();
      if (value.isGenerator()) generator_ = std::exchange(value, {}).toGenerator();
    }
    if (has_cpu_tensor) use_device(at::kCPU);
  }

  // Returns the operator's results.
  c10::Stack run() {
    const c10::cuda::CUDAGuard guard(*device_);
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const Kernel kernel{op_, name_, multiplications(), take_random_state()};
    const bool is_computed = !has_large_tensor_ || has_sparse_tensor_;
    if (kWaitForTheDevice.contains(name_) && capture_of(stream))
      C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    if (capture_of(stream)) return capture(kernel, is_computed, stream);
    drain(stream);
    Aliases aliases(is_computed ? at::kCPU : at::kMeta);
    c10::Stack results = run_on(aliases, kernel, is_computed ? cpu_key() : c10::DispatchKey::Meta);
    kernel.account(stream, aliases.accesses());
    if (kWaitForTheDevice.contains(name_)) C10_CUDA_CHECK(cudaStreamSynchronize(stream));
    return results;
  }

 private:
  static inline const std::set<std::string> kMixDevices = {"copy_",
                                                           "index",
                                                           "_index_put_impl_",
                                                           "_foreach_copy_",
                                                           "_foreach_addcdiv",
                                                           "_foreach_addcdiv_",
                                                           "_foreach_addcmul",
                                                           "_foreach_addcmul_"};
  static inline const std::set<std::string> kMultiplyMatrices = {"mm", "bmm", "addmm"};
  // The host needs a value from the device, as for the size of the result.
  static inline const std::set<std::string> kWaitForTheDevice = {
      "nonzero",    "masked_select", "_unique2", "unique_consecutive",
      "unique_dim", "equal",         "bincount", "_coalesce"};

  // The part of a call that a graph keeps for its replays.
  struct Kernel {
    void compute(c10::DispatchKey key, c10::Stack& stack) const {
      const bool is_meta = key == c10::DispatchKey::Meta;
      if (is_meta && op.schema().returns().empty()) return stack.clear();
      if (is_meta || !random) return op.redispatchBoxed(c10::DispatchKeySet(key), &stack);

      // Draws depend on the device's seed and offset alone, so saving and restoring its state
      // works.
      static std::mutex mutex;
      const std::lock_guard lock(mutex);
      const auto read = [&](const auto& field) -> uint64_t {
        return random->captured_ ? *reinterpret_cast<uint64_t*>(readable(field.ptr)) : field.val;
      };
      at::Generator cpu = at::detail::getDefaultCPUGenerator();
      const at::Tensor saved = cpu.get_state();
      cpu.set_current_seed(read(random->seed_) * 1000003 + read(random->offset_) +
                           random->offset_intragraph_);
      op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
      cpu.set_state(saved);
    }

    // The bytes that it moves to and from memory.
    double traffic(const std::vector<Access>& accesses) const {
      // These touch only the rows that they are given.
      if (name == "index_select") return 2 * accesses.back().bytes;
      if (name == "index_add_" || name == "index_copy_") return 3 * accesses.back().bytes;
      if (name == "index_fill_") return 0;
      const int passes_over_written =
          name.starts_with("_fused") ? 2 : 1;  // An optimizer reads them too.
      double bytes = 0;
      for (const Access& access : accesses)
        bytes += access.bytes * (access.writes ? passes_over_written : 1);
      return bytes;
    }

    void account(cudaStream_t stream, const std::vector<Access>& accesses) const {
      note(stream, name, accesses, kernel_seconds(traffic(accesses), operations));
      count("kernels");
      for (const Access& access : accesses)
        count("bytes written", access.writes ? access.bytes : 0);
    }

    c10::OperatorHandle op;
    std::string name;
    double operations;
    std::optional<at::PhiloxCudaState> random;
  };

  template <class Function>
  static void replace_tensors(c10::IValue& value, const Function& function) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = function(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list = value.toList().copy();
      for (size_t i = 0; i < list.size(); ++i) {
        c10::IValue element = list.get(i);
        replace_tensors(element, function);
        list.set(i, std::move(element));
      }
      value = list;
    }
  }

  static std::vector<at::Tensor> tensors_in(c10::Stack stack) {
    std::vector<at::Tensor> tensors;
    for (c10::IValue& value : stack) {
      replace_tensors(value,
                      [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
    }
    return tensors;
  }

  void use_device(at::Device device) {
    if (!device_) device_ = device;
    TORCH_CHECK(*device_ == device || kMixDevices.contains(name_), name_,
                ": Expected all tensors to be on the same device, but found ", *device_, " and ",
                device);
  }

  c10::DispatchKey cpu_key() const {
    return has_sparse_tensor_ ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
  }

  // Counted as in bf16, so that those of wider types count for more.
  double multiplications() const {
    if (!kMultiplyMatrices.contains(name_)) return 0;
    const c10::IValue* factors = &arguments_[name_ == "addmm" ? 1 : 0];
    const at::Tensor& left = factors[0].toTensor();
    return 2.0 * left.numel() * factors[1].toTensor().size(-1) * left.itemsize() / 2;
  }

  std::optional<at::PhiloxCudaState> take_random_state() const {
    if (!op_.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
    auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        generator_, at::cuda::detail::getDefaultCUDAGenerator());
    const std::lock_guard lock(generator->mutex_);
    return generator->philox_cuda_state(/*increment=*/4);
  }

  // A real kernel asks for a pointer to write through, which ends copy-on-write. Those that take
  // lists of tensors do not, and the `_foreach` ones raise the version themselves.
  void announce_write(const at::Tensor& tensor) const {
    if (name_.starts_with("_foreach")) {
      tensor.unsafeGetTensorImpl()->bump_version();
    } else if (!name_.starts_with("_fused") && tensor.has_storage()) {
      tensor.storage().mutable_data();
    }
  }

  c10::Stack arguments_as(Aliases& aliases) const {
    c10::Stack stack = arguments_;
    for (size_t i = 0; i < stack.size(); ++i) {
      const c10::AliasInfo* aliasing = op_.schema().arguments()[i].alias_info();
      replace_tensors(stack[i], [&](const at::Tensor& tensor) {
        if (!tensor.is_cuda()) return tensor;
        const bool writes = aliasing && aliasing->isWrite();
        if (writes) announce_write(tensor);
        return aliases.of(tensor, writes);
      });
    }
    return stack;
  }

  c10::Stack run_on(Aliases& aliases, const Kernel& kernel, c10::DispatchKey key) const {
    c10::Stack stack = arguments_as(aliases);
    kernel.compute(key, stack);
    aliases.bring_back_what_moved();
    for (c10::IValue& value : stack) {
      replace_tensors(value, [&](const at::Tensor& result) {
        const at::Tensor original = aliases.original_of(result);
        return original.defined() ? original : aliases.copy_to(*device_, result);
      });
    }
    return stack;
  }

  // The inputs hold nothing yet, so the capture only allocates the results.
  c10::Stack capture(const Kernel& kernel, bool is_computed, cudaStream_t stream) const {
    Aliases shapes(at::kMeta), values(at::kCPU);
    const c10::Stack results = run_on(shapes, kernel, c10::DispatchKey::Meta);
    const c10::Stack arguments = arguments_as(values);
    std::vector<at::Tensor> targets = tensors_in(results);
    for (at::Tensor& target : targets) target = values.of(target, true);
    submit(stream, [=, accesses = shapes.accesses()](cudaStream_t running) {
      drain(running);
      if (is_computed) {
        const auto guard = hide_calls();
        c10::Stack stack = arguments;
        kernel.compute(c10::DispatchKey::CPU, stack);
        const std::vector<at::Tensor> computed = tensors_in(stack);
        for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(computed.at(i));
      }
      kernel.account(running, accesses);
    });
    return results;
  }

  const c10::OperatorHandle op_;
  const std::string name_;
  c10::Stack arguments_;
  std::optional<at::Device> device_;
  std::optional<at::Generator> generator_;
  bool has_sparse_tensor_ = false, has_large_tensor_ = false;
};

}  // namespace emulator
