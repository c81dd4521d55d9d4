#include "schedule/layout.h"

#include <map>

namespace flexreduce {

void Layout::append(const std::vector<int>& order, const std::vector<GradientSpec>& specs,
                    const BucketSizes& sizes) {
  struct Draft {
    std::vector<int> parameters;
    int64_t bytes = 0;
    int64_t capacity = 0;
    size_t complete_at = 0;
  };
  size_t tail = order.size();
  for (int64_t bytes = 0; sizes.last > 0 && tail > 0 && bytes < sizes.last;) {
    bytes += specs[order[tail - 1]].most_bytes();
    if (bytes <= sizes.last || tail == order.size()) --tail;
  }

  // The last gradient is left out. It is often an embedding table's, which takes no time to
  // compute.
  int64_t remainder = 0;
  for (size_t at = 0; at + 1 < order.size(); ++at) remainder += specs[order[at]].most_bytes();
  const auto capacity_at = [&](size_t position) {
    const int64_t capacity = sizes.capacities[std::min(position, sizes.capacities.size() - 1)];
    if (sizes.most_share_of_remainder == 1) return capacity;
    return std::min(capacity,
                    std::max<int64_t>(sizes.last, remainder * sizes.most_share_of_remainder));
  };

  std::vector<Draft> drafts;
  std::map<int, size_t> filling;  // By kind.
  for (size_t at = 0; at < order.size(); ++at) {
    const GradientSpec& spec = specs[order[at]];
    if (at == tail) filling.clear();
    const auto found = filling.find(spec.kind);
    // A bucket closes before the gradient that would overfill it, unless it would be nearly empty.
    const auto has_room = [&](const Draft& draft) {
      if (draft.parameters.size() >= sizes.most_slots) return false;
      return draft.bytes + spec.most_bytes() <= draft.capacity || draft.bytes < draft.capacity / 16;
    };
    if (found == filling.end() || !has_room(drafts[found->second])) {
      const size_t position = buckets_.size() + drafts.size();
      filling[spec.kind] = drafts.size();
      drafts.emplace_back().capacity = capacity_at(position);
    }
    Draft& draft = drafts[filling[spec.kind]];
    draft.parameters.push_back(order[at]);
    draft.bytes += spec.most_bytes();
    draft.complete_at = at;
    remainder -= spec.most_bytes();
  }

  std::sort(drafts.begin(), drafts.end(),
            [](const Draft& a, const Draft& b) { return a.complete_at < b.complete_at; });
  slots_.resize(specs.size());
  for (const Draft& draft : drafts) add_bucket(draft.parameters, specs, sizes.alignment);
}

void Layout::add_bucket(const std::vector<int>& parameters, const std::vector<GradientSpec>& specs,
                        int alignment) {
  const GradientSpec& first = specs[parameters.front()];
  Bucket bucket{parameters, 0, first.element_bytes, first.partition};
  const int64_t step = std::max(1, alignment / bucket.element_bytes);
  int index_in_bucket = 0;
  for (int parameter : parameters) {
    const int64_t offset = (bucket.count + step - 1) / step * step;
    slots_[parameter] = {static_cast<int>(buckets_.size()), index_in_bucket++, offset,
                         specs[parameter].count};
    slotted_.set(parameter);
    bucket.count = offset + specs[parameter].count;
  }
  buckets_.push_back(std::move(bucket));
}

bool Layout::groups_like(const Layout& other) const {
  bool same = slotted_ == other.slotted_;
  slotted_.for_each(
      [&](int parameter) { same = same && bucket_of(parameter) == other.bucket_of(parameter); });
  return same;
}

double Layout::delay(const std::vector<int>& arrivals) const {
  std::vector<double> bytes(buckets_.size()), ready_at(buckets_.size());
  double now = 0, waited = 0;  // Time is counted in the bytes that have arrived.
  for (int parameter : arrivals) {
    const int bucket = bucket_of(parameter);
    if (bucket < 0) continue;
    const auto size = static_cast<double>(slots_[parameter].count * buckets_[bucket].element_bytes);
    ready_at[bucket] = now += size;
    bytes[bucket] += size;
    waited -= size * now;
  }
  double launched_at = 0;
  for (size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    launched_at = std::max(launched_at, ready_at[bucket]);
    waited += bytes[bucket] * launched_at;
  }
  return now > 0 ? waited / (now * now) : 0;
}

}  // namespace flexreduce
