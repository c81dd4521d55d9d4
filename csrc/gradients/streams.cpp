#include "gradients/streams.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "gradients/bucket_storage.h"

namespace flexreduce {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// It is always the same, since the allocator keeps separate memory for each stream. Its priority is
// high so that its few short kernels do not queue behind those of backward.
c10::Stream side_stream(c10::Device device) {
  static std::mutex mutex;
  static auto& streams = *new std::map<std::pair<c10::DeviceType, int>, c10::Stream>;
  const std::lock_guard lock(mutex);
  const std::pair key(device.type(), int{device.index()});
  if (!streams.count(key)) {
    const c10::impl::VirtualGuardImpl guard(device.type());
    streams.emplace(key, guard.getStreamFromGlobalPool(device, /*isHighPriority=*/true));
  }
  return streams.at(key);
}

// The event is recorded now, not when autograd accumulated, so it covers a repeat too. CUDA lets an
// event be destroyed while a stream still waits for it.
void follow(const c10::Stream& follower, const c10::Stream& leader) {
  if (follower == leader) return;
  c10::Event event(leader.device_type());
  event.record(leader);
  event.block(follower);
}

}  // namespace

std::vector<c10::Stream> Streams::of_caller(const std::vector<c10::Device>& devices) {
  std::vector<c10::Stream> streams;
  for (c10::Device device : devices) {
    if (!device.is_cpu()) streams.push_back(current_stream(device));
  }
  return streams;
}

std::optional<c10::Stream> Streams::callers_on(c10::Device device) const {
  const auto is_there = [device](const c10::Stream& stream) { return stream.device() == device; };
  const auto found = std::find_if(callers_.begin(), callers_.end(), is_there);
  return found == callers_.end() ? std::nullopt : std::optional(*found);
}

void Streams::note(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::Stream stream = current_stream(device);
  if (std::find(used_.begin(), used_.end(), stream) == used_.end()) used_.push_back(stream);
}

void Streams::join(c10::Device device) {
  if (device.is_cpu()) return;
  const c10::Stream stream = current_stream(device);
  for (const c10::Stream& other : used_) {
    if (other.device() == device) follow(stream, other);
  }
  note(device);
}

void Streams::join_all() {
  for (const c10::Stream& other : used_) follow(current_stream(other.device()), other);
}

void Streams::hand_back() const {
  for (const c10::Stream& caller : callers_) follow(caller, current_stream(caller.device()));
}

c10::Event Streams::record_on_current(c10::Device device) {
  c10::Event event(device.type());
  event.record(current_stream(device));
  return event;
}

c10::Stream Streams::side_stream_after(const c10::Event& event) {
  const c10::Stream stream = side_stream(event.device());
  event.block(stream);
  return stream;
}

void Streams::follow_recorded(BucketStorage& buffer) {
  for (const c10::Stream& reader : buffer.take_recorded_streams()) {
    follow(current_stream(buffer.flat().device()), reader);
  }
}

void Streams::protect(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return;
  if (tensor.is_sparse()) {
    protect(tensor._indices());
    return protect(tensor._values());
  }
  if (!has_own_memory(tensor)) return;
  // The caching allocator ignores memory that is not its own, as a lease is not.
  const BucketStorage* lender = BucketStorage::lender_of(tensor);
  const c10::DataPtr& memory = (lender ? lender->flat() : tensor).storage().data_ptr();
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(memory, current_stream(tensor.device()));
}

}  // namespace flexreduce
