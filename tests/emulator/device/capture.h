// CUDA graphs. A capture keeps what each stream was asked to do, and a replay asks it again of
// streams of the graph's own, so that replays are checked for races like any other work.
#pragma once

#include "device/streams.h"

namespace emulator {

struct Graph;

// Calls `action` with the stream now or, if the stream is capturing, with its stand-in at each
// replay.
void submit(cudaStream_t stream, std::function<void(cudaStream_t)> action);

// `submit` for a kernel or a copy that runs `work` on the stream's thread.
void submit_kernel(cudaStream_t stream, const std::string& name,
                   const std::vector<Access>& accesses, std::function<void()> work);

// The graph that the stream is capturing into, or null.
Graph* capture_of(cudaStream_t stream);
uint64_t id_of(const Graph& graph);
size_t count_nodes(const Graph& graph);

cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t end_capture(cudaStream_t stream, Graph** graph);
void replay(Graph& graph, cudaStream_t stream);

// What an event stands for that was recorded on a capturing stream.
struct CapturedPoint;
std::shared_ptr<CapturedPoint> record_in_capture(cudaStream_t stream);
// This brings a stream that is not capturing yet into the capture.
cudaError_t wait_in_capture(cudaStream_t stream, const std::shared_ptr<CapturedPoint>& point);

// Reports that `call` broke a rule of capture, makes every open capture fail, and returns `error`.
cudaError_t refuse_in_capture(const std::string& call,
                              cudaError_t error = cudaErrorStreamCaptureUnsupported);

// CUDA forbids calls that may synchronise while a capture is open, on whichever stream, unless the
// modes of the capture and of the calling thread allow them.
cudaStreamCaptureMode& thread_capture_mode();
bool may_synchronise();
bool is_any_capture_open();

}  // namespace emulator
