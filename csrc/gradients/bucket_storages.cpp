#include "gradients/bucket_storages.h"

namespace flexreduce {

void BucketStorages::follow_layout() {
  if (layout_version_ == schedule_.layout_version()) return;
  layout_version_ = schedule_.layout_version();
  pairs_.assign(schedule_.layout().buckets().size(), {});
}

void BucketStorages::reserve(Transport& transport) {
  follow_layout();
  allocate_missing(transport);
  for (const Pair& pair : pairs_) {
    if (pair.current) pair.current->prepare_leases();
  }
}

void BucketStorages::allocate_missing(Transport& transport) {
  const auto is_allocated = [](const Pair& pair) { return pair.current != nullptr; };
  if (std::all_of(pairs_.begin(), pairs_.end(), is_allocated)) return;
  for (Parameter& parameter : registry_.all()) {
    // Gradients will move over one bucket at a time, so that there are never two copies of all.
    if (parameter.whole_grad().defined() || parameter.has_changed()) return;
  }
  for (size_t bucket = 0; bucket < pairs_.size(); ++bucket) {
    if (!pairs_[bucket].current) pairs_[bucket].current = allocate(bucket, transport);
  }
}

void BucketStorages::pin() { pinned_.insert(pinned_.end(), pairs_.begin(), pairs_.end()); }

void BucketStorages::release() {
  for (Pair& pair : pairs_) {
    if (pair.current) pair = {nullptr, nullptr, pair.current, pair.spare};
  }
}

void BucketStorages::forget_recorded_streams() {
  for (const Pair& pair : pairs_) {
    for (const auto& buffer :
         {pair.current, pair.spare, pair.released_current.lock(), pair.released_spare.lock()}) {
      if (buffer) buffer->take_recorded_streams();
    }
  }
}

std::shared_ptr<BucketStorage> BucketStorages::allocate(int bucket, Transport& transport) {
  const Bucket& shape = schedule_.layout().buckets()[bucket];
  const Signature& signature = registry_[shape.parameters.front()].signature;
  const auto options = c10::TensorOptions(registry_.wire_dtype(signature)).device(signature.device);
  return std::make_shared<BucketStorage>(shape, transport.allocate(shape, options));
}

std::vector<int> BucketStorages::held_in(const BucketStorage& buffer,
                                         const std::vector<Write>& writes) const {
  std::vector<int> held;
  for (const Write& write : writes) {
    const Slot& slot = schedule_.layout().slot(write.index);
    if (buffer.is_leased(slot) && !buffer.holds(slot, write.gradient)) held.push_back(write.index);
  }
  return held;
}

BucketStorage& BucketStorages::writable(int bucket, const std::vector<Write>& writes,
                                        Transport& transport) {
  follow_layout();
  auto& [current, spare, released_current, released_spare] = pairs_[bucket];
  if (!current) {
    current = released_current.lock();
    spare = released_spare.lock();
  }
  if (current && !held_in(*current, writes).empty()) {
    std::swap(current, spare);
    // A variable that lingers from the last step holds one buffer. A growing list holds both.
    const std::vector<int> kept = current ? held_in(*current, writes) : std::vector<int>();
    for (int index : kept) registry_[index].is_kept_by_user = true;
    if (!kept.empty()) current = nullptr;
  }
  if (!current) current = allocate(bucket, transport);
  return *current;
}

}  // namespace flexreduce
