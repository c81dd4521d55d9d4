#include "coordinator/wrapper_list.h"

#include "coordinator/wrapper.h"

namespace flexreduce {
namespace {

struct WrapperList {
  std::mutex mutex;
  std::vector<std::weak_ptr<Wrapper>> wrappers;
};

// It is never destroyed, since autograd's threads may outlive the statics.
WrapperList& wrapper_list = *new WrapperList;

}  // namespace

void add_to_wrapper_list(const std::shared_ptr<Wrapper>& wrapper) {
  const std::lock_guard lock(wrapper_list.mutex);
  auto& wrappers = wrapper_list.wrappers;
  const auto is_gone = [](const std::weak_ptr<Wrapper>& each) { return each.expired(); };
  wrappers.erase(std::remove_if(wrappers.begin(), wrappers.end(), is_gone), wrappers.end());
  wrappers.push_back(wrapper);
}

Wrappers all_wrappers() {
  std::unique_lock lock(wrapper_list.mutex);
  const std::vector<std::weak_ptr<Wrapper>> listed = wrapper_list.wrappers;
  lock.unlock();  // A wrapper that dies below takes the GIL.
  Wrappers alive;
  for (const std::weak_ptr<Wrapper>& weak : listed) {
    std::shared_ptr<Wrapper> wrapper = weak.lock();
    if (wrapper && !wrapper->is_detached()) alive.push_back(std::move(wrapper));
  }
  return alive;
}

Wrappers wrappers_on(const Connection& connection) {
  Wrappers found = all_wrappers();
  const auto is_elsewhere = [&](const auto& each) { return each->connection.get() != &connection; };
  found.erase(std::remove_if(found.begin(), found.end(), is_elsewhere), found.end());
  return found;
}

}  // namespace flexreduce
