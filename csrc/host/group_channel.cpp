#include "host/group_channel.h"

#include <ATen/ops/from_blob.h>

namespace flexreduce {

Bytes GroupChannel::end() {
  int64_t header[] = {static_cast<int64_t>(topic_), static_cast<int64_t>(message_.size())};
  const at::Tensor gathered = group_.gather(at::from_blob(header, {2}, at::kLong).clone());
  const auto headers = gathered.accessor<int64_t, 2>();
  int64_t longest = 0;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    check_topic(static_cast<char>(headers[peer][0]), peer);
    longest = std::max(longest, headers[peer][1]);
  }
  Bytes merged;
  if (longest == 0) return merged;
  message_.resize(longest);
  const at::Tensor all =
      group_.gather(at::from_blob(message_.data(), {longest}, at::kByte).clone());
  const auto* messages = static_cast<const char*>(all.const_data_ptr());
  for (int peer = 0; peer < ranks.size(); ++peer) {
    merge(topic_, merged, Bytes(messages + peer * longest, headers[peer][1]));
  }
  return merged;
}

}  // namespace flexreduce
