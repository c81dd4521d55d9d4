// Chooses buckets, gaps, broadcasts and embedding rows from what a call and a byte cost on a link.
#pragma once

#include "transport/transport.h"

namespace flexreduce {

Policy policy_for_group(const Setting& setting, const Group& group);

}  // namespace flexreduce
