// The module through which tests and benchmarks reach each kernel.
#include <ATen/core/Tensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <vector>

#include "kernels/aten_pack.h"
#include "kernels/batches.h"
#include "kernels/cpu/variants.h"
#include "kernels/cuda/nvrtc.h"
#include "kernels/element_types.h"
#include "kernels/pack.h"

namespace flexreduce {
namespace {

using PackSources = std::vector<std::optional<at::Tensor>>;

void check_kernel_operand(const at::Tensor& tensor, c10::Device device, c10::ScalarType dtype,
                          int64_t count) {
  TORCH_CHECK(tensor.is_contiguous() && tensor.device() == device &&
                  tensor.scalar_type() == dtype && tensor.numel() == count,
              "expected ", count, " contiguous ", dtype, " elements on ", device);
}

struct PackCall {
  PackCall(const PackSources& sources, const std::vector<at::Tensor>& targets)
      : device(targets.at(0).device()), from(targets[0].scalar_type()), to(from) {
    TORCH_CHECK(sources.size() == targets.size(), "expected one source for each target");
    for (const auto& source : sources) {
      if (source) from = source->scalar_type();
    }
    for (size_t i = 0; i < targets.size(); ++i) {
      const int64_t count = targets[i].numel();
      check_kernel_operand(targets[i], device, to, count);
      if (sources[i]) check_kernel_operand(*sources[i], device, from, count);
      spans.push_back(
          {sources[i] ? sources[i]->data_ptr() : nullptr, targets[i].data_ptr(), count});
    }
  }

  c10::Device device;
  c10::ScalarType from, to;
  std::vector<Span> spans;
};

const CpuVariant& cpu_variant_named(const std::string& name, c10::Device device) {
  for (const CpuVariant& variant : cpu_variants()) {
    if (name == variant.name && device.is_cpu()) return variant;
  }
  TORCH_CHECK(false, "no kernels named ", name, " on ", device);
}

void pack_tensors(const PackSources& sources, const std::vector<at::Tensor>& targets, double scale,
                  const std::optional<std::string>& kernels) {
  const PackCall call(sources, targets);
  if (!kernels) return pack(call.device, call.from, call.to, scale, call.spans);
  if (*kernels == "aten") return aten_pack(call.device, call.from, call.to, scale, call.spans);
  cpu_variant_named(*kernels, call.device).pack(call.from, call.to, scale, call.spans);
}

// Runs the CUDA kernel's threads one after another, from `first_tile` on. Returns the launches.
int pack_on_host_grid(const PackSources& sources, const std::vector<at::Tensor>& targets,
                      double scale, int first_tile) {
  const PackCall call(sources, targets);
  TORCH_CHECK(call.device.is_cpu() && first_tile >= 0, "expected CPU tensors and a tile's index");
  int launches = 0;
  grid::for_each_batch(call.spans, call.from == call.to && scale == 1, [&](const auto& batch) {
    ++launches;
    visit_element_types(call.from, call.to, [&](auto source_type, auto target_type) {
      for (int tile = first_tile; tile < batch.tiles; ++tile) {
        for (int thread = 0; thread < grid::kThreads; ++thread) {
          grid::run_thread<decltype(source_type), decltype(target_type)>(batch, scale, tile,
                                                                         thread);
        }
      }
    });
  });
  return launches;
}

void sum_tensors(const std::vector<std::pair<at::Tensor, double>>& weighted,
                 const std::vector<at::Tensor>& targets,
                 const std::optional<std::string>& kernels) {
  const c10::ScalarType dtype = targets.at(0).scalar_type();
  const int64_t count = targets[0].numel();
  std::vector<Term> terms;
  std::vector<void*> addresses;
  for (const auto& [values, weight] : weighted) {
    check_kernel_operand(values, c10::kCPU, dtype, count);
    terms.push_back({values.data_ptr(), weight});
  }
  for (const at::Tensor& target : targets) {
    check_kernel_operand(target, c10::kCPU, dtype, count);
    addresses.push_back(target.data_ptr());
  }
  const auto sum = kernels ? cpu_variant_named(*kernels, c10::kCPU).weighted_sum : weighted_sum;
  sum(dtype, count, terms, addresses);
}

}  // namespace

PYBIND11_MODULE(kernels_under_test, kernels) {
  using pybind11::arg;
  kernels.def("pack", &pack_tensors, arg("sources"), arg("targets"), arg("scale"),
              arg("kernels") = pybind11::none());
  kernels.def("pack_on_host_grid", &pack_on_host_grid, arg("sources"), arg("targets"), arg("scale"),
              arg("first_tile") = 0);
  kernels.def("weighted_sum", &sum_tensors, arg("terms"), arg("targets"),
              arg("kernels") = pybind11::none());
  kernels.def("pack_kernels", &pack_kernels);
  kernels.def("nvrtc_architectures", &nvrtc_architectures);
  kernels.def("compile_pack_kernel",
              [](int architecture, c10::ScalarType from, c10::ScalarType to) {
                const CompiledKernel compiled = compile_pack_kernel(architecture, from, to);
                return std::pair(pybind11::bytes(compiled.image), pybind11::bytes(compiled.name));
              });
  kernels.def("cpu_variants", [] {
    std::vector<std::string> names;
    for (const CpuVariant& variant : cpu_variants()) names.push_back(variant.name);
    return names;
  });
  kernels.attr("TILE_ELEMENTS") = grid::kTileElements;
  kernels.attr("BATCH_SPANS") = grid::kBatchSpans;
}

}  // namespace flexreduce
