#include "device/streams.h"

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "device/costs.h"

namespace emulator {
namespace {

// A real device runs behind its host, so a query does not succeed the moment work is done here.
// Otherwise the allocator's polling would order launches that a card leaves unordered.
constexpr auto kQueryLag = std::chrono::milliseconds(20);

struct Stream {
  Stream(int device, bool is_default) : device(device), is_default(is_default) {}

  bool is_idle() const { return queued == finished; }

  const int device;
  const bool is_default;
  int index = -1;  // In a Clock. It is given on first use, since torch makes many that stay unused.
  Clock clock;
  std::deque<std::function<void()>> queue;
  std::condition_variable has_work;
  uint64_t queued = 0, finished = 0;
  double modelled_time = 0;
};

auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& used_streams = *new std::vector<Stream*>;
auto& default_streams = *new std::map<int, Stream>;
auto& host_clock = *new Clock;
double host_time = 0;
double owed_by_default_stream = 0;
thread_local Stream* served = nullptr;

Stream& find(cudaStream_t handle) {
  Stream& stream =
      is_default_stream(handle)
          ? default_streams.try_emplace(current_device(), current_device(), true).first->second
          : *reinterpret_cast<Stream*>(handle);
  if (stream.index < 0) {
    stream.index = used_streams.size();
    used_streams.push_back(&stream);
  }
  stream.clock.merge(host_clock);
  return stream;
}

void serve(Stream* stream) {
  served = stream;
  std::unique_lock lock(mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    const auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    work();
    lock.lock();
    ++stream->finished;
    progress.notify_all();
  }
}

void push(Stream& stream, std::function<void()> work) {
  if (stream.queued++ == 0) std::thread(serve, &stream).detach();
  stream.queue.push_back(std::move(work));
  stream.has_work.notify_one();
}

void count_launch(Stream& stream, const std::string& name, const std::vector<Access>& accesses) {
  stream.clock.tick(stream.index);
  host_time += kHostSecondsPerLaunch;
  for (const Access& access : accesses) {
    if (access.bytes && on_device(access.begin))
      check_races(stream.index, stream.clock, name, access);
  }
}

// Kernels share one card, so what a side stream spends also delays the default stream's next
// kernel.
void spend_on(Stream& stream, double seconds) {
  stream.modelled_time += seconds;
  if (stream.is_default) {
    stream.modelled_time += std::exchange(owed_by_default_stream, 0);
  } else {
    owed_by_default_stream += seconds;
  }
}

std::shared_ptr<Point> record_on(Stream& stream) {
  auto point = std::make_shared<Point>();
  point->clock = stream.clock;
  const auto reach = [point, &stream, recorded = host_time] {
    point->modelled_time = std::max(stream.modelled_time, recorded);
    point->is_reached = true;
    point->reached_at = std::chrono::steady_clock::now();
  };
  if (stream.is_idle()) {
    reach();
  } else {
    push(stream, [reach] {
      const std::lock_guard lock(mutex);
      reach();
    });
  }
  return point;
}

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

cudaStream_t new_stream() {
  return reinterpret_cast<cudaStream_t>(new Stream(current_device(), false));
}

bool is_default_stream(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

int device_of_stream(cudaStream_t stream) {
  return is_default_stream(stream) ? current_device() : reinterpret_cast<Stream*>(stream)->device;
}

void launch(cudaStream_t handle, const std::string& name, const std::vector<Access>& accesses,
            std::function<void()> work) {
  const std::lock_guard lock(mutex);
  Stream& stream = find(handle);
  count_launch(stream, name, accesses);
  push(stream, [work = std::move(work), launched = host_time] {
    modelled_time() = std::max(modelled_time(), launched);
    work();
  });
}

double& modelled_time() { return served->modelled_time; }

void spend(double seconds) {
  const std::lock_guard lock(mutex);
  spend_on(*served, seconds);
}

void drain(cudaStream_t handle) {
  std::unique_lock lock(mutex);
  Stream& stream = find(handle);
  progress.wait(lock, [&, target = stream.queued] { return stream.finished >= target; });
}

void note(cudaStream_t handle, const std::string& name, const std::vector<Access>& accesses,
          double seconds) {
  const std::lock_guard lock(mutex);
  Stream& stream = find(handle);
  count_launch(stream, name, accesses);
  stream.modelled_time = std::max(stream.modelled_time, host_time);
  spend_on(stream, seconds);
}

std::shared_ptr<Point> record(cudaStream_t handle) {
  const std::lock_guard lock(mutex);
  return record_on(find(handle));
}

void stream_waits(cudaStream_t handle, std::shared_ptr<Point> point) {
  const std::lock_guard lock(mutex);
  Stream& stream = find(handle);
  stream.clock.merge(point->clock);
  const auto pass = [point, &stream] {
    const double idle = std::max(0.0, point->modelled_time - stream.modelled_time);
    stream.modelled_time += idle;
    if (stream.is_default) owed_by_default_stream = std::max(0.0, owed_by_default_stream - idle);
  };
  if (point->is_reached && stream.is_idle()) return pass();
  push(stream, [point, pass] {
    std::unique_lock lock(mutex);
    progress.wait(lock, [&] { return point->is_reached; });
    pass();
  });
}

void host_waits(const Point& point) {
  std::unique_lock lock(mutex);
  progress.wait(lock, [&] { return point.is_reached; });
  host_clock.merge(point.clock);
  host_time = std::max(host_time, point.modelled_time);
}

void host_waits_for_device(int device) {
  std::vector<std::shared_ptr<Point>> points;
  {
    const std::lock_guard lock(mutex);
    for (Stream* stream : used_streams) {
      if (stream->device == device) points.push_back(record_on(*stream));
    }
  }
  for (const auto& point : points) host_waits(*point);
}

bool is_reached(const Point& point) {
  const std::lock_guard lock(mutex);
  return point.is_reached;
}

bool host_sees_done(const Point& point) {
  const std::lock_guard lock(mutex);
  if (!point.is_reached) return false;
  if (host_clock.covers(point.clock)) return true;
  if (std::chrono::steady_clock::now() - point.reached_at < kQueryLag) return false;
  host_clock.merge(point.clock);
  return true;
}

}  // namespace emulator
