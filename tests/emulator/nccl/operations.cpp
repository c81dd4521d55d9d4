#include "nccl/operations.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "device/costs.h"
#include "device/reports.h"

namespace emulator {
namespace {

using enum Kind;

struct BFloat16 {
  BFloat16(float value) {
    const auto all = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// All that the ranks must agree on.
std::string describe(const Operation& operation) {
  return std::string(operation.name()) + " of " + std::to_string(operation.count) +
         " elements of type " + std::to_string(operation.type) + ", op " +
         std::to_string(operation.reduction) + ", root " + std::to_string(operation.root);
}

template <class T>
T combine(ncclRedOp_t reduction, T first, T second) {
  if (reduction == ncclProd) return T(first * second);
  if (reduction == ncclMax) return std::max(first, second);
  if (reduction == ncclMin) return std::min(first, second);
  return T(first + second);
}

// As NCCL does, this averages floats by scaling each part, and integers by dividing the sum.
template <class T>
void reduce_as(const Operation& operation, const std::vector<std::string>& parts) {
  const bool is_average = operation.reduction == ncclAvg;
  const double factor = is_average ? 1.0 / parts.size() : operation.factor;
  T* output = reinterpret_cast<T*>(readable(operation.output));
  for (size_t peer = 0; peer < parts.size(); ++peer) {
    const T* part = reinterpret_cast<const T*>(parts[peer].data());
    for (size_t i = 0; i < operation.count; ++i) {
      const T next = factor == 1 || std::is_integral_v<T> ? part[i] : T(part[i] * factor);
      output[i] = peer == 0 ? next : combine(operation.reduction, output[i], next);
    }
  }
  if (std::is_integral_v<T> && is_average) {
    for (size_t i = 0; i < operation.count; ++i) output[i] = T(output[i] / T(parts.size()));
  }
}

void reduce(const Operation& operation, const std::vector<std::string>& parts) {
  constexpr decltype(&reduce_as<float>) by_type[] = {
      reduce_as<int8_t>,  reduce_as<uint8_t>,  reduce_as<int32_t>,  reduce_as<uint32_t>,
      reduce_as<int64_t>, reduce_as<uint64_t>, reduce_as<_Float16>, reduce_as<float>,
      reduce_as<double>,  reduce_as<BFloat16>};
  if (operation.type > ncclBfloat16) return fault("not emulated: " + describe(operation));
  by_type[operation.type](operation, parts);
}

bool ranks_agree_on(const Operation& operation) {
  const std::string mine = describe(operation);
  for (const std::string& theirs : operation.comm->exchange(Channel::kCollectives, mine)) {
    if (theirs == mine) continue;
    fault("mismatch, which hangs or corrupts on a card: " + mine + " meets " + theirs);
    operation.comm->error = ncclInvalidUsage;
    return false;
  }
  return true;
}

void run_collective(const Operation& operation) {
  if (!ranks_agree_on(operation) || skips(operation.bytes())) return;
  ncclComm& comm = *operation.comm;
  const Kind kind = operation.kind;
  const size_t stride = kind == kReduceScatter || kind == kAlltoAll ? operation.bytes() : 0;
  for (int peer = 0; peer < comm.size; ++peer) {
    const bool receives = peer == operation.root || (kind != kReduce && kind != kGather);
    const size_t bytes = receives && operation.input_bytes() ? operation.bytes() : 0;
    comm.put(peer, Channel::kCollectives, {readable(operation.input) + peer * stride, bytes});
  }
  std::vector<std::string> parts;
  for (int peer = 0; peer < comm.size; ++peer)
    parts.push_back(comm.take(peer, Channel::kCollectives));
  if (operation.output_bytes() == 0) return;
  if (kind == kAllReduce || kind == kReduce || kind == kReduceScatter)
    return reduce(operation, parts);
  char* output = readable(operation.output);
  for (const std::string& part : parts) output = std::copy(part.begin(), part.end(), output);
}

void start_transfer(const Operation& operation) {
  if (operation.kind == kRecv)
    return operation.comm->put(operation.root, Channel::kReceiverReady, "");
  const size_t bytes = skips(operation.bytes()) ? 0 : operation.bytes();
  operation.comm->put(operation.root, Channel::kSends, {readable(operation.input), bytes});
}

// A send ends only once its receive has started.
void finish_transfer(const Operation& operation) {
  const bool is_send = operation.kind == kSend;
  const std::string message =
      operation.comm->take(operation.root, is_send ? Channel::kReceiverReady : Channel::kSends);
  if (is_send || skips(operation.bytes())) return;
  if (message.size() != operation.bytes())
    fault("mismatch: " + describe(operation) + " meets a send of another size");
  std::memcpy(readable(operation.output), message.data(),
              std::min(message.size(), operation.bytes()));
}

// A launch starts when its last rank does, and costs one latency however many operations it holds.
void advance_time(const std::vector<Operation>& operations) {
  const Operation& first = operations[0];
  if (first.is_collective()) {
    for (const std::string& microseconds :
         first.comm->exchange(Channel::kCollectives, std::to_string(1e6 * modelled_time()))) {
      modelled_time() = std::max(modelled_time(), std::stod(microseconds) / 1e6);
    }
  }
  double bytes = 0;
  for (const Operation& each : operations) {
    bytes += each.kind == kBroadcast || each.kind == kReduce ? each.bytes() : each.bytes_sent();
  }
  const bool is_plain_sum = first.kind == kAllReduce && first.reduction == ncclSum;
  if (first.comm->size > 1) modelled_time() += collective_seconds(bytes, is_plain_sum);
}

}  // namespace

const char* Operation::name() const {
  constexpr const char* names[] = {"ncclAllReduce", "ncclBroadcast",     "ncclReduce",
                                   "ncclAllGather", "ncclReduceScatter", "ncclAlltoAll",
                                   "ncclGather",    "ncclSend",          "ncclRecv"};
  return names[static_cast<int>(kind)];
}

size_t Operation::bytes() const {
  constexpr size_t by_type[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * by_type[type];
}

size_t Operation::input_bytes() const {
  if (kind == kRecv || (kind == kBroadcast && comm->rank != root)) return 0;
  return bytes() * (kind == kReduceScatter || kind == kAlltoAll ? comm->size : 1);
}

size_t Operation::output_bytes() const {
  const bool is_root = comm->rank == root;
  if (kind == kSend || ((kind == kReduce || kind == kGather) && !is_root)) return 0;
  if (kind == kBroadcast && is_root && input == output) return 0;
  return bytes() * (kind == kAllGather || kind == kAlltoAll || kind == kGather ? comm->size : 1);
}

double Operation::bytes_sent() const {
  const double others = comm->size - 1.0, share = others / comm->size;
  const double copies_by_kind[] = {2 * share, share, share, others, others, others, share, 1, 0};
  return copies_by_kind[static_cast<int>(kind)] * bytes();
}

void run_together(const std::vector<Operation>& operations) {
  try {
    if (is_timing()) advance_time(operations);
    for (const Operation& each : operations) {
      if (!each.is_collective()) start_transfer(each);
    }
    for (const Operation& each : operations) {
      each.is_collective() ? run_collective(each) : finish_transfer(each);
    }
  } catch (const Aborted&) {
    // The stream goes on, and the outputs hold whatever they held.
  }
}

}  // namespace emulator
