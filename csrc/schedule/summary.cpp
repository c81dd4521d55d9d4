#include "schedule/summary.h"

#include <cstring>

namespace flexreduce {
namespace {

constexpr size_t kSummaryHeader = sizeof(Summary::flags) + sizeof(Summary::graph);

}  // namespace

Bytes Summary::encode(size_t parameters) const {
  const size_t width = (parameters + 7) / 8;
  Bytes message(kSummaryHeader + 3 * width, '\0');
  message[0] = static_cast<char>(flags);
  std::memcpy(&message[1], &graph, sizeof graph);
  size_t at = kSummaryHeader;
  for (const Bits* bits : {&sent, &leftover, &sparse}) {
    message.replace(at, bits->bytes().size(), bits->bytes());
    at += width;
  }
  return Bits(message).bytes();  // Without its trailing zeros: usually the last two sets.
}

Summary Summary::decode(const Bytes& message, size_t parameters) {
  const size_t width = (parameters + 7) / 8;
  Bytes whole = message;
  whole.resize(kSummaryHeader + 3 * width);
  Summary summary;
  summary.flags = static_cast<uint8_t>(whole[0]);
  std::memcpy(&summary.graph, &whole[1], sizeof summary.graph);
  size_t at = kSummaryHeader;
  for (Bits* bits : {&summary.sent, &summary.leftover, &summary.sparse}) {
    *bits = Bits(std::string_view(whole).substr(at, width));
    at += width;
  }
  return summary;
}

}  // namespace flexreduce
