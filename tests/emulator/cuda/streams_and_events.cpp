// The runtime's streams and events. Every stream is non-blocking, as torch's are.
#include <mutex>

#include "cuda/errors.h"
#include "device/capture.h"
#include "device/costs.h"
#include "device/reports.h"

using namespace emulator;

namespace {

// What an event's last record left. At most one member is set.
struct Record {
  std::shared_ptr<Point> point;
  std::shared_ptr<CapturedPoint> captured;
};

auto& mutex = *new std::mutex;

Record record_of(cudaEvent_t event) {
  const std::lock_guard lock(mutex);
  return *reinterpret_cast<Record*>(event);
}

cudaError_t check_host_may_see(cudaStream_t stream, const char* call) {
  return capture_of(stream) || !may_synchronise() ? remember(refuse_in_capture(call)) : cudaSuccess;
}

cudaError_t check_host_may_see(const Record& record, const std::string& call) {
  if (record.captured)
    return remember(refuse_in_capture(call + " of a captured event", cudaErrorCapturedEvent));
  return may_synchronise() ? cudaSuccess : remember(refuse_in_capture(call));
}

void synchronize(const Point& point) {
  count("host waits");
  host_waits(point);
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  if (is_any_capture_open()) return remember(refuse_in_capture("cudaDeviceSynchronize"));
  count("host waits");
  host_waits_for_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new_stream();
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = check_host_may_see(stream, "cudaStreamSynchronize")) return error;
  synchronize(*record(stream));
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (const cudaError_t error = check_host_may_see(stream, "cudaStreamQuery")) return error;
  const auto point = record(stream);
  if (!is_reached(*point)) return cudaErrorNotReady;
  host_waits(*point);
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  submit(stream, [=](cudaStream_t running) {
    launch(running, "a host function", {}, [=] { function(data); });
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Record);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Record*>(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  count("events");
  const auto store = [event](Record made) {
    const std::lock_guard lock(mutex);
    *reinterpret_cast<Record*>(event) = std::move(made);
  };
  if (capture_of(stream) && !(flags & cudaEventRecordExternal)) {
    store({nullptr, record_in_capture(stream)});
  } else {
    submit(stream, [store](cudaStream_t running) { store({record(running), nullptr}); });
  }
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Record last = record_of(event);
  if (last.captured) return remember(wait_in_capture(stream, last.captured));
  if (capture_of(stream) && !(flags & cudaEventWaitExternal)) {
    if (!last.point) return cudaSuccess;
    return remember(
        refuse_in_capture("a wait for an event from outside it", cudaErrorStreamCaptureIsolation));
  }
  submit(stream, [event](cudaStream_t running) {
    if (const auto point = record_of(event).point) stream_waits(running, point);
  });
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Record last = record_of(event);
  if (const cudaError_t error = check_host_may_see(last, "cudaEventQuery")) return error;
  return !last.point || host_sees_done(*last.point) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Record last = record_of(event);
  if (const cudaError_t error = check_host_may_see(last, "cudaEventSynchronize")) return error;
  if (last.point) synchronize(*last.point);
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Record records[] = {record_of(start), record_of(end)};
  for (const Record& each : records) {
    if (const cudaError_t error = check_host_may_see(each, "cudaEventElapsedTime")) return error;
    if (!each.point) return remember(cudaErrorInvalidResourceHandle);
    if (!is_reached(*each.point)) return cudaErrorNotReady;
  }
  const Point &first = *records[0].point, &last = *records[1].point;
  const std::chrono::duration<double> real = last.reached_at - first.reached_at;
  *milliseconds = 1e3 * (is_timing() ? last.modelled_time - first.modelled_time : real.count());
  return cudaSuccess;
}

}  // extern "C"
