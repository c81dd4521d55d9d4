// What each thread of the CUDA pack does. It is plain C++ that needs no header, so that NVRTC can
// compile it and the tests can run every thread of a grid on the host.
//
// A *tile* is up to kTileElements consecutive elements of one span, and belongs to one block.
// A *batch* is as many spans as fit in a kernel's arguments, and is one launch.
// A *packet* is what a thread moves with one load and one store.
#pragma once

#include "kernels/element.h"
#include "kernels/span.h"

#ifdef __CUDA_ARCH__
#define FLEXREDUCE_UNROLL _Pragma("unroll")
#else
#define FLEXREDUCE_UNROLL
#endif

namespace flexreduce::grid {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kTileElements = 8192;
constexpr int kBatchSpans = 144;

// Passed by value, so a launch reads no host memory later and a CUDA graph can capture it.
struct Batch {
  Span spans[kBatchSpans];
  int32_t first_tile[kBatchSpans];
  int32_t size = 0;
  int32_t tiles = 0;
};
static_assert(sizeof(Batch) + sizeof(double) <= 4096, "every GPU takes 4 KiB of arguments");

template <class T, int Width>
struct __attribute__((may_alias, aligned(sizeof(T) * Width))) Packet {
  T lanes[Width];
};

// One thread's share of `packets` packets. Neighbouring threads take neighbouring packets, and each
// issues several loads before its first store, since the compiler must assume that they alias.
template <int Width, class From, class To>
inline void move_packets(const From* source, To* target, int packets, Math<From, To> scale,
                         int thread) {
  const auto* input = reinterpret_cast<const Packet<From, Width>*>(source);
  auto* output = reinterpret_cast<Packet<To, Width>*>(target);
  for (int first = thread; first < packets; first += kLoadsInFlight * kThreads) {
    Packet<From, Width> loaded[kLoadsInFlight] = {};
    FLEXREDUCE_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kThreads;
      if (input != nullptr && at < packets) loaded[load] = input[at];
    }
    FLEXREDUCE_UNROLL
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int at = first + load * kThreads;
      if (at >= packets) break;
      Packet<To, Width> result;
      FLEXREDUCE_UNROLL
      for (int lane = 0; lane < Width; ++lane) {
        result.lanes[lane] = scaled<To>(loaded[load].lanes[lane], scale);
      }
      output[at] = result;
    }
  }
}

// How many elements lie before the first packet boundary at or after `address`.
template <int Width, class T>
inline int elements_to_boundary(const T* address) {
  return static_cast<int>((Width - reinterpret_cast<uintptr_t>(address) / sizeof(T) % Width) %
                          Width);
}

// A tile is a head, a body of aligned packets and a tail. If source and target reach a packet
// boundary at different elements, it is all head.
template <class From, class To>
inline void move_tile(const From* source, To* target, int count, Math<From, To> scale, int thread) {
  constexpr int width = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  int head = elements_to_boundary<width>(target);
  if (head > count || (source != nullptr && elements_to_boundary<width>(source) != head)) {
    head = count;
  }
  const int packets = (count - head) / width;
  const int tail = head + packets * width;
  move_packets<1>(source, target, head, scale, thread);
  move_packets<width>(source ? source + head : source, target + head, packets, scale, thread);
  move_packets<1>(source ? source + tail : source, target + tail, count - tail, scale, thread);
}

// Everything that one thread of one block does.
template <class From, class To>
inline void run_thread(const Batch& batch, Math<From, To> scale, int tile, int thread) {
  int index = 0;  // The last span whose first tile is at or before `tile`.
  for (int end = batch.size; end - index > 1;) {
    const int middle = (index + end) / 2;
    if (batch.first_tile[middle] <= tile) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const Span span = batch.spans[index];
  const int64_t start = static_cast<int64_t>(tile - batch.first_tile[index]) * kTileElements;
  const int64_t left = span.count - start;
  const int count = left < kTileElements ? static_cast<int>(left) : kTileElements;
  const From* source = span.source ? static_cast<const From*>(span.source) + start : nullptr;
  // A missing source loads as zeros, and a scale of one keeps them positive and finite.
  move_tile(source, static_cast<To*>(span.target) + start, count,
            source ? scale : Math<From, To>{1}, thread);
}

}  // namespace flexreduce::grid
