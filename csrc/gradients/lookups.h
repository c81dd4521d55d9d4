// The rows of one embedding table that a round's lookups read on this rank.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <deque>

#include "schedule/bits.h"

namespace flexreduce {

class Lookups {
 public:
  // Starts copying the indices to the host, on the current stream.
  void add(const at::Tensor& indices);
  // Waits for those copies. They come before backward's kernels, so this waits for none of those.
  Bits rows(int64_t count) const;

  // This gradient is a sum of the lookups' own, and stays so until anything changes it.
  void note_sum(const at::Tensor& gradient) {
    sum_ = gradient;
    version_ = gradient._version();
    values_ = gradient.const_data_ptr();
  }
  void forget_sum() { sum_.reset(); }
  bool is_sum(const at::Tensor& gradient) const {
    return sum_.defined() && sum_.is_same(gradient) && gradient._version() == version_ &&
           gradient.const_data_ptr() == values_;
  }

 private:
  std::vector<at::Tensor> indices_;
  std::deque<c10::Event> copied_;
  at::Tensor sum_;
  int64_t version_ = 0;
  const void* values_ = nullptr;  // A move into a slot gives the tensor a new version counter.
};

// The rows as an index tensor on the device. It does not wait for the device.
at::Tensor index_tensor(const Bits& rows, c10::Device device);

}  // namespace flexreduce
