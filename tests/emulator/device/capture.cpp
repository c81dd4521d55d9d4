#include "device/capture.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "device/reports.h"

namespace emulator {

struct Graph {
  struct Step {
    size_t branch;
    std::function<void(cudaStream_t)> action;
  };
  // One for each stream that took part. The first is the one on which the capture began.
  struct Branch {
    cudaStream_t stand_in;
    Clock nodes;  // How many nodes of each branch come before this branch's next.
  };

  uint64_t id = 0;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalidated = false;
  std::vector<Branch> branches;
  std::vector<Step> steps;
  size_t nodes = 0;
};

struct CapturedPoint {
  Graph* graph;
  Clock nodes;
  std::shared_ptr<Point> in_this_replay;
};

namespace {

struct Member {
  Graph* graph;
  size_t branch;
};

auto& mutex = *new std::mutex;
auto& capturing = *new std::map<cudaStream_t, Member>;
uint64_t captures_begun = 0;

const Member* member_for(cudaStream_t stream) {
  const auto found = capturing.find(stream);
  return found == capturing.end() ? nullptr : &found->second;
}

const Member& add_branch(Graph* graph, cudaStream_t stream) {
  const int device = std::exchange(current_device(), device_of_stream(stream));
  graph->branches.push_back({new_stream(), {}});
  current_device() = device;
  return capturing[stream] = {graph, graph->branches.size() - 1};
}

bool is_open(const Graph* graph) {
  return std::any_of(capturing.begin(), capturing.end(),
                     [&](const auto& each) { return each.second.graph == graph; });
}

}  // namespace

void submit(cudaStream_t stream, std::function<void(cudaStream_t)> action) {
  {
    const std::lock_guard lock(mutex);
    if (const Member* member = member_for(stream)) {
      Graph& graph = *member->graph;
      graph.branches[member->branch].nodes.tick(member->branch);
      graph.steps.push_back({member->branch, std::move(action)});
      ++graph.nodes;
      return;
    }
  }
  action(stream);
}

void submit_kernel(cudaStream_t stream, const std::string& name,
                   const std::vector<Access>& accesses, std::function<void()> work) {
  submit(stream, [=](cudaStream_t running) {
    count("kernels");
    for (const Access& access : accesses) count("bytes written", access.writes ? access.bytes : 0);
    launch(running, name, accesses, work);
  });
}

Graph* capture_of(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  const Member* member = member_for(stream);
  return member ? member->graph : nullptr;
}

uint64_t id_of(const Graph& graph) { return graph.id; }

size_t count_nodes(const Graph& graph) { return graph.nodes; }

cudaError_t begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::lock_guard lock(mutex);
  if (is_default_stream(stream)) return cudaErrorStreamCaptureUnsupported;
  if (member_for(stream)) return cudaErrorIllegalState;
  auto* graph = new Graph;
  graph->id = ++captures_begun;
  graph->mode = mode;
  add_branch(graph, stream);
  return cudaSuccess;
}

cudaError_t end_capture(cudaStream_t stream, Graph** result) {
  const std::lock_guard lock(mutex);
  *result = nullptr;
  const Member* member = member_for(stream);
  if (!member) return cudaErrorIllegalState;
  if (member->branch != 0) return cudaErrorStreamCaptureUnmatched;
  Graph* graph = member->graph;
  std::erase_if(capturing, [&](const auto& each) { return each.second.graph == graph; });
  if (graph->is_invalidated) return cudaErrorStreamCaptureInvalidated;
  for (const Graph::Branch& branch : graph->branches) {
    if (graph->branches[0].nodes.covers(branch.nodes)) continue;
    fault("capture: a stream's work was not joined to the stream on which the capture began");
    return cudaErrorStreamCaptureUnjoined;
  }
  *result = graph;
  return cudaSuccess;
}

void replay(Graph& graph, cudaStream_t stream) {
  for (const Graph::Step& step : graph.steps) {
    step.action(step.branch == 0 ? stream : graph.branches[step.branch].stand_in);
  }
}

std::shared_ptr<CapturedPoint> record_in_capture(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  const auto [graph, branch] = *member_for(stream);
  auto point = std::make_shared<CapturedPoint>(graph, graph->branches[branch].nodes, nullptr);
  graph->steps.push_back(
      {branch, [point](cudaStream_t running) { point->in_this_replay = record(running); }});
  return point;
}

cudaError_t wait_in_capture(cudaStream_t stream, const std::shared_ptr<CapturedPoint>& point) {
  std::unique_lock lock(mutex);
  const Member* member = member_for(stream);
  if (!is_open(point->graph) && !member) return cudaSuccess;
  if (is_default_stream(stream) || (member && member->graph != point->graph)) {
    lock.unlock();
    return refuse_in_capture(
        "a wait for a captured event by the default stream or by another capture",
        cudaErrorStreamCaptureIsolation);
  }
  const auto [graph, branch] = member ? *member : add_branch(point->graph, stream);
  graph->branches[branch].nodes.merge(point->nodes);
  graph->steps.push_back(
      {branch, [point](cudaStream_t running) { stream_waits(running, point->in_this_replay); }});
  return cudaSuccess;
}

cudaError_t refuse_in_capture(const std::string& call, cudaError_t error) {
  fault("capture: " + call + " is not allowed");
  const std::lock_guard lock(mutex);
  for (const auto& [_, member] : capturing) member.graph->is_invalidated = true;
  return error;
}

cudaStreamCaptureMode& thread_capture_mode() {
  thread_local cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  return mode;
}

bool may_synchronise() {
  if (thread_capture_mode() == cudaStreamCaptureModeRelaxed) return true;
  const std::lock_guard lock(mutex);
  return std::none_of(capturing.begin(), capturing.end(), [](const auto& each) {
    const Graph& graph = *each.second.graph;
    if (graph.thread == std::this_thread::get_id())
      return graph.mode != cudaStreamCaptureModeRelaxed;
    return graph.mode == cudaStreamCaptureModeGlobal &&
           thread_capture_mode() == cudaStreamCaptureModeGlobal;
  });
}

bool is_any_capture_open() {
  const std::lock_guard lock(mutex);
  return !capturing.empty();
}

}  // namespace emulator
