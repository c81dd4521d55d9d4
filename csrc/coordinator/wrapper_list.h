// The wrappers of this process.
#pragma once

#include <memory>
#include <vector>

namespace flexreduce {

class Connection;
class Wrapper;
using Wrappers = std::vector<std::shared_ptr<Wrapper>>;

// The list does not keep the wrapper alive.
void add_to_wrapper_list(const std::shared_ptr<Wrapper>& wrapper);
// Those that still have their hooks, in the order of construction.
Wrappers all_wrappers();
// Those of them that use this connection's process group.
Wrappers wrappers_on(const Connection& connection);

}  // namespace flexreduce
