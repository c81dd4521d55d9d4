#pragma once

#include <vector>

namespace flexreduce {

// The order in which this rank expects gradients, learned from rounds that each show only some.
class ArrivalOrder {
 public:
  void reset(std::vector<int> order);
  const std::vector<int>& parameters() const { return order_; }

  // A parameter that arrived later than expected moves to just after the one that it followed.
  // Nothing moves forward, since one early guess stalls every bucket behind it.
  void observe(const std::vector<int>& arrivals);

 private:
  std::vector<int> order_;
  std::vector<int> place_in_order_;
};

}  // namespace flexreduce
