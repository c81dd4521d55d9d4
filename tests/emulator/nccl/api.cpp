// NCCL's calls: groups, launches, and the life of a communicator.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <random>
#include <set>
#include <system_error>
#include <utility>

#include "device/capture.h"
#include "device/reports.h"
#include "nccl/operations.h"

using namespace emulator;
using enum Kind;

namespace {

constexpr auto kPremultipliedSum = static_cast<ncclRedOp_t>(100);
thread_local double premultiplier = 1;

// What has been asked for since the outermost ncclGroupStart.
thread_local struct {
  int depth = 0;
  std::vector<Operation> operations;
  std::set<int> devices_with_aborts;
} group;

void launch_together(ncclComm* comm, const std::vector<Operation>& operations) {
  // NCCL connects its rings in the first collective, which blocks the host until all ranks come.
  if (operations[0].is_collective() && !comm->has_connected_rings.exchange(true))
    comm->exchange(Channel::kHosts, "");
  std::vector<Access> accesses;
  for (const Operation& each : operations) {
    accesses.push_back({each.input, each.input_bytes(), false});
    accesses.push_back({each.output, each.output_bytes(), true});
  }
  submit(operations[0].stream, [=](cudaStream_t stream) {
    const int device = std::exchange(current_device(), comm->device);
    // A communicator runs its launches in order, whichever streams they are on.
    if (const auto previous = comm->last_launch.load()) stream_waits(stream, previous);
    count("collectives");
    for (const Operation& each : operations) count("bytes sent", each.bytes_sent());
    launch(stream, operations[0].name(), accesses, [operations] { run_together(operations); });
    comm->last_launch = record(stream);
    current_device() = device;
  });
}

ncclResult_t end_group() {
  // An abort ends by freeing device memory, which waits for all that runs on the card. So it hangs
  // behind a stuck collective of another communicator, unless that one is aborted at the same time.
  for (int device : std::exchange(group.devices_with_aborts, {})) host_waits_for_device(device);
  std::map<std::pair<ncclComm*, cudaStream_t>, std::vector<Operation>> launches;
  for (const Operation& each : std::exchange(group.operations, {}))
    launches[{each.comm, each.stream}].push_back(each);
  try {
    for (const auto& [where, operations] : launches) launch_together(where.first, operations);
  } catch (const Aborted&) {
    return ncclInternalError;
  }
  return ncclSuccess;
}

ncclResult_t add_to_group(Operation operation) {
  if (operation.comm->is_aborted()) return ncclInvalidArgument;
  const auto is_elsewhere = [&](const void* address, size_t bytes) {
    return bytes > 0 && !(on_device(address) && device_of(address) == operation.comm->device);
  };
  if (is_elsewhere(operation.input, operation.input_bytes()) ||
      is_elsewhere(operation.output, operation.output_bytes())) {
    fault(std::string(operation.name()) +
          " was given memory that is not on its communicator's device");
    return ncclInvalidArgument;
  }
  if (operation.count == 0 && operation.is_collective()) return ncclSuccess;
  if (operation.reduction == kPremultipliedSum) operation.factor = premultiplier;
  group.operations.push_back(operation);
  return group.depth > 0 ? ncclSuccess : end_group();
}

ncclResult_t make_communicator(ncclComm_t* comm, const std::string& id, int size, int rank) {
  try {
    *comm = new ncclComm(id, size, rank);
  } catch (const std::system_error&) {
    return ncclSystemError;
  }
  count("communicators");
  std::string card = std::to_string(current_device());
  for (const char* name : {"NCCL_HOSTID", "CUDA_VISIBLE_DEVICES"}) {
    if (const char* value = std::getenv(name)) card.append(" ").append(value);
  }
  if (std::ranges::count((*comm)->exchange(Channel::kHosts, card), card) == 1) return ncclSuccess;
  fault("NCCL refuses two ranks on one card");
  return ncclInvalidUsage;
}

double read_scalar(const void* value, ncclDataType_t type) {
  if (type == ncclDouble) return *static_cast<const double*>(value);
  if (type == ncclFloat) return *static_cast<const float*>(value);
  if (type == ncclHalf) return *static_cast<const _Float16*>(value);
  return std::bit_cast<float>(uint32_t{*static_cast<const uint16_t*>(value)} << 16);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  for (char& byte : id->internal) byte = random();
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return make_communicator(comm, {id.internal, sizeof id.internal}, size, rank);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t*) {
  *child = nullptr;
  try {
    const auto colors = comm->exchange(Channel::kHosts, std::to_string(color));
    const auto keys = comm->exchange(Channel::kHosts, std::to_string(key));
    const std::string id = comm->id + std::to_string(++comm->splits) + "/" + colors[comm->rank];
    int size = 0, rank = 0;
    for (int peer = 0; peer < comm->size; ++peer) {
      if (colors[peer] != colors[comm->rank]) continue;
      ++size;
      rank += std::pair(std::stoi(keys[peer]), peer) < std::pair(key, comm->rank);
    }
    return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : make_communicator(child, id, size, rank);
  } catch (const Aborted&) {
    return ncclInternalError;
  }
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (const auto last = comm ? comm->last_launch.load() : nullptr) host_waits(*last);
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  if (comm) comm->abort();
  return ncclSuccess;
}
ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  if (comm) comm->abort();
  return ncclCommFinalize(comm);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->abort();
  group.devices_with_aborts.insert(comm->device);
  return group.depth > 0 ? ncclSuccess : end_group();
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return "see the emulator's report"; }

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() { return --group.depth > 0 ? ncclSuccess : end_group(); }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t) {
  premultiplier = read_scalar(readable(scalar), type);
  *op = kPremultipliedSum;
  return ncclSuccess;
}
ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

#define BUFFERS const void *input, void *output, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) {
  return add_to_group({kAllReduce, input, output, count, type, comm, stream, op});
}
ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) {
  return add_to_group({kBroadcast, input, output, count, type, comm, stream, ncclSum, root});
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, WHERE) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) {
  return add_to_group({kReduce, input, output, count, type, comm, stream, op, root});
}
ncclResult_t ncclAllGather(BUFFERS, WHERE) {
  return add_to_group({kAllGather, input, output, count, type, comm, stream});
}
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) {
  return add_to_group({kReduceScatter, input, output, count, type, comm, stream, op});
}
ncclResult_t ncclAlltoAll(BUFFERS, WHERE) {
  return add_to_group({kAlltoAll, input, output, count, type, comm, stream});
}
ncclResult_t ncclGather(BUFFERS, int root, WHERE) {
  return add_to_group({kGather, input, output, count, type, comm, stream, ncclSum, root});
}
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, WHERE) {
  return add_to_group({kSend, input, nullptr, count, type, comm, stream, ncclSum, peer});
}
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, WHERE) {
  return add_to_group({kRecv, nullptr, output, count, type, comm, stream, ncclSum, peer});
}

}  // extern "C"
