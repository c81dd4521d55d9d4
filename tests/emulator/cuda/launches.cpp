// Launches of kernels that nvcc compiled into a library, and of those that a program loads itself.
#include "cuda/launches.h"

#include <cxxabi.h>
#include <elf.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <unordered_map>

#include "cuda/devices.h"
#include "cuda/errors.h"
#include "device/reports.h"
#include "device/streams.h"

using namespace emulator;

namespace {

using Twin = std::function<void(const Launch&)>;

// Libraries register their kernels before this one's static variables are made.
auto& registered_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

auto& twins() {
  static auto& all = *new std::map<std::string, Twin>;
  return all;
}

// What stands between <<< and >>>.
thread_local struct {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
} configuration;

std::string demangle(const char* mangled) {
  if (!mangled) return "an unnamed kernel";
  char* demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : mangled;
  std::free(demangled);
  return name;
}

const Twin* find_twin(const std::string& name) {
  for (const auto& [part, twin] : twins()) {
    if (name.find(part) != name.npos) return &twin;
  }
  return nullptr;
}

cudaError_t launch_twin(const char* mangled, const Launch& launch) {
  const std::string name = demangle(mangled);
  const Twin* twin = find_twin(name);
  if (!twin) {
    fault("not emulated: the kernel " + name.substr(0, 300));
    return cudaErrorNotSupported;
  }
  if (launch.grid.x == 0) return cudaErrorInvalidConfiguration;
  if (device_of_stream(launch.stream) != current_device()) return cudaErrorInvalidResourceHandle;
  (*twin)(launch);
  return cudaSuccess;
}

// Machine code is an ELF file, which ends with one of its two tables. PTX is text.
std::string_view whole_image(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) return image;
  const auto& file = *reinterpret_cast<const Elf64_Ehdr*>(image);
  return {image, std::max(file.e_shoff + file.e_shnum * file.e_shentsize,
                          file.e_phoff + file.e_phnum * file.e_phentsize)};
}

}  // namespace

void emulator::add_twin(const std::string& name_part, Twin twin) {
  twins()[name_part] = std::move(twin);
}

extern "C" {

// The calls that nvcc generates.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  registered_names()[kernel] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, 0, stream);
}

// The runtime.
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t stream) {
  return remember(launch_twin(registered_names()[kernel], {grid, block, arguments, stream}));
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  return remember(find_twin(demangle(registered_names()[kernel]))
                      ? cudaSuccess
                      : cudaErrorNoKernelImageForDevice);
}

// The driver, whose error codes are the runtime's. A library is its image, and a kernel is its
// name.
int cuLibraryLoadData(std::string** library, const char* image) {
  *library = new std::string(whole_image(image));
  return cudaSuccess;
}
int cuLibraryGetKernel(const char** kernel, const std::string* library, const char* name) {
  if (library->find(name) == library->npos) return cudaErrorSymbolNotFound;
  *kernel = strdup(name);
  return cudaSuccess;
}
int cuLaunchKernel(const char* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                   cudaStream_t stream, void** arguments) {
  if (is_default_stream(stream) && !has_current_context()) return cudaErrorDeviceUninitialized;
  return launch_twin(kernel,
                     {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, arguments, stream});
}

}  // extern "C"
