// What NCCL's kernels do: the data that each operation moves, and what that costs.
#pragma once

#include "nccl/communicator.h"

namespace emulator {

enum class Kind {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kReduceScatter,
  kAlltoAll,
  kGather,
  kSend,
  kRecv
};

struct Operation {
  const char* name() const;
  bool is_collective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
  size_t bytes() const;  // Of `count` elements.
  size_t input_bytes() const;
  size_t output_bytes() const;
  double bytes_sent() const;  // By one rank of a ring, on average.

  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  ncclComm* comm;
  cudaStream_t stream;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;  // Or the peer of a send or a receive.
  double factor = 1;
};

// Runs one launch on its stream's thread. As on a card, that holds the stream until the other ranks
// have launched their parts, or the communicator is aborted.
void run_together(const std::vector<Operation>& operations);

}  // namespace emulator
