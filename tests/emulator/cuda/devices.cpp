// What the runtime, the driver and NVML say about the cards, and which card a thread uses.
#include "cuda/devices.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

#include "cuda/errors.h"
#include "device/reports.h"
#include "device/streams.h"

using namespace emulator;

namespace {

std::atomic<bool> has_context[kMostDevices];
thread_local bool is_context_current = false;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

int installed_cards() { return std::min(setting("EMULATOR_CARDS", 2), kMostDevices); }

int visible_cards() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return installed_cards();
  const std::string_view listed = variable;
  return listed.empty() ? 0 : std::min<int>(installed_cards(), 1 + std::ranges::count(listed, ','));
}

// The driver numbers its attributes as the runtime does.
int attribute(int which) {
  const int architecture = setting("EMULATOR_ARCHITECTURE", 90);
  if (which == cudaDevAttrComputeCapabilityMajor) return architecture / 10;
  if (which == cudaDevAttrComputeCapabilityMinor) return architecture % 10;
  return which == cudaDevAttrMemoryPoolsSupported;
}

// The library with ATen's kernels needs torch, so it loads when torch first looks for devices.
void load_kernels() {
  static std::atomic<bool> is_loaded;
  if (is_loaded.exchange(true) || dlopen(std::getenv("EMULATOR_KERNELS"), RTLD_NOW)) return;
  fault(dlerror());
  std::abort();
}

int unsupported_driver_call() { return cudaErrorNotSupported; }

// Most calls only fill in their one result. Success is zero in all three libraries.
template <class Result, class Value>
cudaError_t answer(Result* result, Value value) {
  *result = value;
  return cudaSuccess;
}

}  // namespace

void emulator::use_context(int device) {
  has_context[device] = true;
  is_context_current = true;
}

bool emulator::has_current_context() { return is_context_current; }

extern "C" {

// The runtime.
cudaError_t cudaGetDeviceCount(int* number) {
  load_kernels();
  *number = visible_cards();
  return *number ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device()); }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_cards()) return remember(cudaErrorInvalidDevice);
  use_context(device);
  return answer(&current_device(), device);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = {};
  std::strcpy(card->name, "Emulated card");
  card->uuid.bytes[0] = card->pciBusID = device + 1;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = 132;
  card->warpSize = 32;
  card->totalGlobalMem = kCardBytes;
  card->sharedMemPerBlock = 48 << 10;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  std::fill_n(card->maxGridSize, 3, 65535);
  std::fill_n(card->maxThreadsDim, 3, 1024);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, attribute(which));
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  if (result) *result = cudaDriverEntryPointSuccess;
  void* emulated = dlsym(RTLD_DEFAULT, name);
  return answer(function, emulated ? emulated : reinterpret_cast<void*>(unsupported_driver_call));
}

// The driver.
int cuInit(unsigned) { return cudaSuccess; }
int cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
int cuDeviceGetAttribute(int* value, int which, int) { return answer(value, attribute(which)); }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, has_context[device].load());
}
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return answer(context, &has_context[device]);
}
int cuCtxGetCurrent(void** context) {
  return answer(context, is_context_current ? &has_context[current_device()] : nullptr);
}
int cuCtxSetCurrent(void* context) { return answer(&is_context_current, context != nullptr); }
// NVRTC asks for the driver's cache of compiled kernels, and does without it.
int cuGetExportTable() { return unsupported_driver_call(); }
int cuGetErrorString(int, const char** text) { return answer(text, "not emulated"); }

// NVML, through which torch counts devices without starting CUDA, and reports a full card.
constexpr int kNvmlNotSupported = 3;
int nvmlInit() { return cudaSuccess; }
int nvmlInit_v2() { return cudaSuccess; }
int nvmlDeviceGetCount_v2(unsigned* number) { return answer(number, installed_cards()); }
int nvmlDeviceGetHandleByPciBusId_v2() { return cudaSuccess; }
int nvmlDeviceGetHandleByUUID() { return cudaSuccess; }
// The cards have NVLink unless another link is being modelled.
int nvmlDeviceGetP2PStatus(void*, void*, int, int* status) {
  const char* link = std::getenv("EMULATOR_LINK");
  return answer(status, !link || link == std::string_view("nvlink") ? 0 : 5);
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* number) { return answer(number, 0); }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, CUDART_VERSION); }

}  // extern "C"
