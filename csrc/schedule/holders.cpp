#include "schedule/holders.h"

#include <vector>

namespace flexreduce {

Bytes Holders::encode(const Bits& held, size_t parameters, int rank, int ranks) {
  const Bytes own = held.padded(parameters), none(own.size(), '\0');
  Bytes message = own;
  for (int bit = 1; bit < ranks; bit *= 2) message += rank & bit ? none + own : own + none;
  return message;
}

Holders Holders::decode(const Bytes& merged, size_t parameters, Bytes experts) {
  const size_t width = (parameters + 7) / 8;
  const auto set_at = [&](size_t start) {
    return Bits(std::string_view(merged).substr(std::min(start, merged.size()), width));
  };
  Holders holders{set_at(0), {}, std::move(experts)};
  Bits single;
  std::vector<Bits> with_one;
  for (size_t start = width; width > 0 && start < merged.size(); start += 2 * width) {
    if (with_one.empty()) single = holders.held;
    with_one.push_back(set_at(start + width));
    single = single - (set_at(start) & with_one.back());
  }
  single.for_each([&](int parameter) {
    int& rank = holders.single[parameter];
    for (size_t bit = 0; bit < with_one.size(); ++bit) rank |= with_one[bit][parameter] << bit;
  });
  return holders;
}

}  // namespace flexreduce
