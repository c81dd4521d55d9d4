#include "host/collectives_in_flight.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>
#include <set>
#include <thread>

// These are null unless torch has loaded the libraries that have them.
extern "C" __attribute__((weak)) int ncclGroupStart();
extern "C" __attribute__((weak)) int ncclGroupEnd();
extern "C" __attribute__((weak)) int cudaStreamIsCapturing(void* stream, int* status);

namespace flexreduce {
namespace {

// The lists and mutexes are never destroyed, since autograd's threads may outlive the statics.
auto& tracking_owners = *new std::vector<CollectivesInFlight*>;
// One mutex guards all objects. Nothing that can block is called while it is held.
auto& in_flight_mutex = *new std::mutex;
auto& abort_mutex = *new std::mutex;

// An event that is recorded during a capture may not be queried. c10 can tell only from torch 2.13.
bool is_capturing_on(c10::Device device) {
  if (!device.is_cuda() || !cudaStreamIsCapturing) return false;
  int status = 0;
  cudaStreamIsCapturing(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle(),
                        &status);
  return status != 0;
}

// [Note: Launches and aborts]
// torch's NCCL backend may end the process if a collective is issued while its group is half
// aborted. So a launch on a device waits for an abort that has begun, and an abort waits for the
// launches that have begun. One that takes longer than this is blocked, and needs the abort.
constexpr auto kLongestLaunch = std::chrono::milliseconds(500);
std::atomic<int> launches_being_issued = 0;

void wait_for_launches_being_issued() {
  const auto deadline = Wait::Clock::now() + kLongestLaunch;
  while (launches_being_issued > 0 && Wait::Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// NCCL's abort waits for the device, and so for the stuck collectives of every other group. So all
// groups must be told to stop before any abort waits. Up to torch 2.14 that takes a thread for
// each. From 2.15 the groups abort under one lock, and an NCCL group puts the wait off until after
// it.
void abort_together(const std::vector<GroupPtr>& groups) {
  std::vector<std::thread> threads;
  for (const GroupPtr& group : groups) {
    threads.emplace_back([&group] {
      if (ncclGroupStart) ncclGroupStart();
      try {
        group->abort();
      } catch (const std::exception& error) {
        TORCH_WARN("flexreduce could not abort a process group, so exit may hang: ", error.what());
      }
      if (ncclGroupEnd) ncclGroupEnd();
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

struct CollectivesInFlight::Entry {
  Entry(GroupPtr group, c10::Device device) : group(std::move(group)), device(device) {}

  void end_with_current_stream() {
    event.emplace(device.type())
        .record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  // `held` is `work` as it was read under the mutex.
  bool is_complete(c10d::Work* held) const {
    try {
      return held ? held->isCompleted() : !event || event->query();
    } catch (const std::exception&) {
      return true;  // The device has failed, which the training thread will hear.
    }
  }

  const GroupPtr group;
  const c10::Device device;
  const Wait::Clock::time_point launched_at = Wait::Clock::now();
  // The issuing thread sets one of the first two, and then the third.
  std::optional<c10::Event> event;
  c10::intrusive_ptr<c10d::Work> work;
  std::atomic<bool> is_issued = false;
};

std::vector<std::weak_ptr<CollectivesInFlight::Entry>>& CollectivesInFlight::with_callers_work_ =
    *new std::vector<std::weak_ptr<Entry>>;

CollectivesInFlight::Tracking::Tracking(CollectivesInFlight& owner, int64_t round,
                                        c10::Device device)
    : owner_(owner) {
  const std::lock_guard lock(in_flight_mutex);
  if (owner.trackings_ == 0 || owner.device_.is_cpu()) owner.device_ = device;
  if (owner.trackings_++ > 0) return;
  tracking_owners.push_back(&owner);
  owner.round_ = round;
  owner.may_be_misordered_ = false;
}

CollectivesInFlight::Tracking::~Tracking() {
  // Freeing a tensor or a group may block, so the entries are let go after the mutex.
  std::deque<std::shared_ptr<Entry>> entries;
  const std::lock_guard lock(in_flight_mutex);
  if (--owner_.trackings_ > 0) return;
  tracking_owners.erase(std::find(tracking_owners.begin(), tracking_owners.end(), &owner_));
  entries.swap(owner_.entries_);
}

void CollectivesInFlight::note_possible_misorder() {
  const std::lock_guard lock(in_flight_mutex);
  may_be_misordered_ = true;
}

void CollectivesInFlight::release_work_that_callers_dropped() {
  std::unique_lock lock(in_flight_mutex);
  const auto candidates = std::exchange(with_callers_work_, {});
  lock.unlock();
  for (const std::weak_ptr<Entry>& weak : candidates) {
    const std::shared_ptr<Entry> entry = weak.lock();
    if (!entry) continue;
    const bool is_dropped = entry->work.use_count() == 1;
    if (is_dropped) entry->end_with_current_stream();
    c10::intrusive_ptr<c10d::Work> released;  // It is freed after the mutex is let go.
    const std::lock_guard relock(in_flight_mutex);
    is_dropped ? released.swap(entry->work) : with_callers_work_.push_back(weak);
  }
}

std::optional<CollectivesInFlight::Oldest> CollectivesInFlight::oldest_incomplete() {
  const auto seconds_since = [](Wait::Clock::time_point time) {
    return std::chrono::duration<double>(Wait::Clock::now() - time).count();
  };
  for (std::shared_ptr<Entry> complete;;) {
    std::unique_lock lock(in_flight_mutex);
    if (!entries_.empty() && entries_.front() == complete) {
      entries_.pop_front();
      progressed_at_ = Wait::Clock::now();
    }
    if (entries_.empty()) return std::nullopt;
    const std::shared_ptr<Entry> entry = entries_.front();
    Oldest oldest{entry->group, round_, seconds_since(entry->launched_at),
                  seconds_since(std::max(entry->launched_at, progressed_at_)), may_be_misordered_};
    if (!entry->is_issued) return oldest;
    const auto work = entry->work;
    lock.unlock();
    if (!entry->is_complete(work.get())) return oldest;
    complete = entry;
  }
}

bool CollectivesInFlight::abort_if_tracking(const std::string& reason) {
  {
    const std::lock_guard lock(in_flight_mutex);
    if (trackings_ == 0 || is_aborted_) return false;
    abort_reason_ = reason;
    is_aborted_ = true;
  }
  abort_groups();
  return true;
}

std::optional<std::string> CollectivesInFlight::abort_reason() {
  return is_aborted_ ? std::optional(abort_reason_) : std::nullopt;
}

void CollectivesInFlight::add_group(const GroupPtr& group) {
  const std::lock_guard lock(in_flight_mutex);
  groups_.try_emplace(group.get(), group);
}

void CollectivesInFlight::abort_groups() noexcept {
  // Gloo cannot abort, and its destructor waits for its collectives, so these are never freed.
  static auto& aborted = *new std::set<GroupPtr>;
  // A second caller waits here, so that it too returns to a device that is no longer stuck.
  const std::lock_guard abort_lock(abort_mutex);
  std::vector<GroupPtr> groups;
  {
    const std::lock_guard lock(in_flight_mutex);
    for (const auto& [address, weak] : groups_) {
      const GroupPtr group = weak.lock();
      if (group && aborted.insert(group).second) groups.push_back(group);
    }
  }
  if (!groups.empty()) wait_for_launches_being_issued();
  abort_together(groups);
}

CollectivesInFlight::Launch::Launch(const GroupPtr& group, bool is_on_device) {
  std::unique_lock lock(in_flight_mutex);
  c10::Device device = c10::kCPU;
  for (CollectivesInFlight* each : tracking_owners) {
    each->groups_.try_emplace(group.get(), group);
    if (device.is_cpu()) device = each->device_;
  }
  lock.unlock();
  if (!is_on_device || device.is_cpu() || is_capturing_on(device)) return;
  release_work_that_callers_dropped();
  entry_ = std::make_shared<Entry>(group, device);
  const std::lock_guard abort_lock(abort_mutex);  // See [Note: Launches and aborts].
  ++launches_being_issued;
  lock.lock();
  for (CollectivesInFlight* each : tracking_owners) {
    if (!each->device_.is_cpu()) each->entries_.push_back(entry_);
  }
}

CollectivesInFlight::Launch::~Launch() {
  if (!entry_) return;
  entry_->is_issued = true;
  --launches_being_issued;
}

void CollectivesInFlight::Launch::ends_with_current_stream() {
  if (entry_) entry_->end_with_current_stream();
}

void CollectivesInFlight::Launch::ends_with_callers_work(c10::intrusive_ptr<c10d::Work> work) {
  if (!entry_ || !work) return;
  const std::lock_guard lock(in_flight_mutex);
  entry_->work = std::move(work);
  with_callers_work_.push_back(entry_);
}

void CollectivesInFlight::Launch::ends_with(c10::intrusive_ptr<c10d::Work> work) {
  if (entry_) entry_->work = std::move(work);
}

}  // namespace flexreduce
