#include "schedule/arrival_order.h"

#include <algorithm>
#include <utility>

namespace flexreduce {

void ArrivalOrder::reset(std::vector<int> order) {
  order_ = std::move(order);
  place_in_order_.assign(order_.size(), 0);
  for (size_t at = 0; at < order_.size(); ++at) place_in_order_[order_[at]] = static_cast<int>(at);
}

void ArrivalOrder::observe(const std::vector<int>& arrivals) {
  const auto is_expected_before = [this](int a, int b) {
    return place_in_order_[a] < place_in_order_[b];
  };
  if (std::is_sorted(arrivals.begin(), arrivals.end(), is_expected_before)) return;

  std::vector<std::pair<int, int>> keys;  // A position, and a place in the queue behind it.
  for (int position : place_in_order_) keys.emplace_back(position, 0);
  for (size_t at = 1; at < arrivals.size(); ++at) {
    const auto previous = keys[arrivals[at - 1]];
    if (keys[arrivals[at]] < previous) keys[arrivals[at]] = {previous.first, previous.second + 1};
  }
  std::vector<int> order = order_;
  std::sort(order.begin(), order.end(), [&keys](int a, int b) { return keys[a] < keys[b]; });
  reset(std::move(order));
}

}  // namespace flexreduce
