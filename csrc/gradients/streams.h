// Orders a round's device work by events. Nothing here blocks the host, or does anything on a CPU.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <vector>

namespace flexreduce {

class BucketStorage;

class Streams {
 public:
  // The current streams, which hold the caller's own reads and writes of the gradients.
  static std::vector<c10::Stream> of_caller(const std::vector<c10::Device>& devices);

  explicit Streams(std::vector<c10::Stream> callers)
      : callers_(callers), used_(std::move(callers)) {}

  std::optional<c10::Stream> callers_on(c10::Device device) const;
  // Notes that the device's current stream has written a gradient. In a hook on an accumulator,
  // that is the accumulator's stream, which the engine has ordered after the gradient's producer.
  void note(c10::Device device);
  // Makes the device's current stream follow every stream that the round has used there so far.
  void join(c10::Device device);
  void join_all();
  // Makes the caller's streams follow the current ones, for a round that ends on another thread.
  void hand_back() const;

  static c10::Event record_on_current(c10::Device device);
  // A stream that follows the event, and none of the computation that has been queued since.
  static c10::Stream side_stream_after(const c10::Event& event);

  // Makes the current stream follow those that the user recorded on the buffer's freed gradients.
  static void follow_recorded(BucketStorage& buffer);
  // Keeps the allocator from reusing a tensor's memory before the current stream has got here.
  static void protect(const at::Tensor& tensor);

 private:
  const std::vector<c10::Stream> callers_;
  std::vector<c10::Stream> used_;
};

}  // namespace flexreduce
