#include "kernels/cuda/nvrtc.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>

#include <algorithm>
#include <iterator>

#include "kernels/cuda/cuda_library.h"
#include "kernels/element_types.h"

// Defines `name` as the text of a file in csrc/.
#define FLEXREDUCE_EMBED(name, path)                          \
  asm(".pushsection .rodata\n" #name ": .incbin \"csrc/" path \
      "\"\n"                                                  \
      ".byte 0\n.popsection");                                \
  extern "C" __attribute__((visibility("hidden"))) const char name[]

FLEXREDUCE_EMBED(flexreduce_pack_kernel_h, "kernels/cuda/pack_kernel.h");
FLEXREDUCE_EMBED(flexreduce_grid_h, "kernels/grid.h");
FLEXREDUCE_EMBED(flexreduce_element_h, "kernels/element.h");
FLEXREDUCE_EMBED(flexreduce_span_h, "kernels/span.h");

namespace flexreduce {
namespace {

struct Nvrtc {
  using Program = void*;
  using Texts = const char* const*;

  // torch has loaded the library of this name already, wherever pip put it.
  std::string file = c10::str("libnvrtc.so.", at::detail::getCUDAHooks().versionCUDART() / 1000);
  at::DynamicLibrary library{file.c_str()};
  CudaFunction<int*> count_architectures{library, "nvrtcGetNumSupportedArchs"};
  CudaFunction<int*> list_architectures{library, "nvrtcGetSupportedArchs"};
  CudaFunction<Program*, const char*, const char*, int, Texts, Texts> create{library,
                                                                             "nvrtcCreateProgram"};
  CudaFunction<Program*> destroy{library, "nvrtcDestroyProgram"};
  CudaFunction<Program, const char*> instantiate{library, "nvrtcAddNameExpression"};
  CudaFunction<Program, int, Texts> compile{library, "nvrtcCompileProgram"};
  CudaFunction<Program, const char*, const char**> mangle{library, "nvrtcGetLoweredName"};

  // `what` is "CUBIN", "PTX" or "ProgramLog".
  std::string output(Program program, const std::string& what) {
    size_t size = 0;
    CudaFunction<Program, size_t*>(library, ("nvrtcGet" + what + "Size").c_str())(program, &size);
    std::string text(size, '\0');
    CudaFunction<Program, char*>(library, ("nvrtcGet" + what).c_str())(program, text.data());
    return text;
  }
};

Nvrtc& nvrtc() {
  static Nvrtc& loaded = *new Nvrtc;
  return loaded;
}

std::string pack_kernel_expression(c10::ScalarType from, c10::ScalarType to) {
  std::string expression;
  visit_element_types(from, to, [&](auto source, auto target) {
    expression = c10::str("flexreduce::pack_kernel<", c10::demangle_type<decltype(source)>(), ", ",
                          c10::demangle_type<decltype(target)>(), ">");
  });
  return expression;
}

}  // namespace

std::vector<int> nvrtc_architectures() {
  int count = 0;
  nvrtc().count_architectures(&count);
  std::vector<int> architectures(count);
  nvrtc().list_architectures(architectures.data());
  return architectures;
}

CompiledKernel compile_pack_kernel(int architecture, c10::ScalarType from, c10::ScalarType to) {
  const std::vector<int> known = nvrtc_architectures();
  const auto after = std::upper_bound(known.begin(), known.end(), architecture);
  TORCH_CHECK(after != known.begin(), "NVRTC does not compile for sm_", architecture);
  const bool is_known = after[-1] == architecture;
  const std::string target = c10::str(is_known ? "-arch=sm_" : "-arch=compute_", after[-1]);
  // A fused multiply-add would round differently from the CPU's kernels and from ATen's.
  const char* const options[] = {target.c_str(), "-std=c++17", "-default-device", "--fmad=false"};

  const char* const names[] = {"kernels/cuda/pack_kernel.h", "kernels/grid.h", "kernels/element.h",
                               "kernels/span.h"};
  const char* const texts[] = {flexreduce_pack_kernel_h, flexreduce_grid_h, flexreduce_element_h,
                               flexreduce_span_h};
  Nvrtc::Program program = nullptr;
  nvrtc().create(&program, "#include \"kernels/cuda/pack_kernel.h\"", "pack.cu", std::size(names),
                 texts, names);
  const auto destroy = c10::make_scope_exit([&] { nvrtc().destroy.status_of(&program); });

  const std::string expression = pack_kernel_expression(from, to);
  nvrtc().instantiate(program, expression.c_str());
  TORCH_CHECK(nvrtc().compile.status_of(program, std::size(options), options) == 0,
              "NVRTC could not compile it: ", nvrtc().output(program, "ProgramLog").c_str());
  const char* name = nullptr;
  nvrtc().mangle(program, expression.c_str(), &name);
  return {nvrtc().output(program, is_known ? "CUBIN" : "PTX"), name};
}

}  // namespace flexreduce
