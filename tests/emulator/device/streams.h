// A stream is a queue with a thread of its own, a vector clock and a modelled time.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <functional>
#include <memory>

#include "device/races.h"

namespace emulator {

// A place in a stream, which is what a recorded event stands for.
struct Point {
  Clock clock;
  bool is_reached = false;
  std::chrono::steady_clock::time_point reached_at;
  double modelled_time = 0;
};

int& current_device();
cudaStream_t new_stream();
bool is_default_stream(cudaStream_t stream);
int device_of_stream(cudaStream_t stream);

// Queues `work`, and returns at once.
void launch(cudaStream_t stream, const std::string& name, const std::vector<Access>& accesses,
            std::function<void()> work);
// For queued work: the modelled time of the stream that runs it, and a kernel's cost in that time.
double& modelled_time();
void spend(double kernel_seconds);

// For a kernel that the caller runs itself: it calls `drain`, does the work, and calls `note`.
// Neither orders anything that the program has not ordered.
void drain(cudaStream_t stream);
void note(cudaStream_t stream, const std::string& name, const std::vector<Access>& accesses,
          double seconds);

std::shared_ptr<Point> record(cudaStream_t stream);
void stream_waits(cudaStream_t stream, std::shared_ptr<Point> point);
void host_waits(const Point& point);
void host_waits_for_device(int device);
// Whether the stream has got there. This alone orders nothing.
bool is_reached(const Point& point);
// A query of an event. If it succeeds, what the host launches next comes after the point.
bool host_sees_done(const Point& point);

}  // namespace emulator
