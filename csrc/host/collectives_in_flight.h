// The collectives that a round, or a sharded pass, has queued on a device.
//
// A host that reads a tensor behind one of them blocks inside the device's driver, where no code of
// ours runs. So another thread (abort_watch.py) looks at this list, and aborts the groups if a
// rank is lost. An aborted collective leaves garbage in its output. The groups are therefore
// aborted only while a `Tracking` exists, whose owner checks `abort_reason` after destroying it,
// and raises.
#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <deque>
#include <map>

#include "host/group.h"

namespace flexreduce {

// Its methods may be called from any thread.
class CollectivesInFlight {
 public:
  // Stands for one collective while it is being issued, which may itself block the host.
  class Launch;

  // Collectives are noted while one of these exists. Several rounds may be open, so they nest.
  class Tracking {
   public:
    Tracking(CollectivesInFlight& owner, int64_t round, c10::Device device);
    Tracking(const Tracking&) = delete;
    ~Tracking();

   private:
    CollectivesInFlight& owner_;
  };

  struct Oldest {
    GroupPtr group;
    int64_t round;
    double seconds_since_launch;
    double seconds_since_progress;  // Since it was launched or the one before it completed.
    bool may_be_misordered;
  };

  // The ranks may have issued this round's collectives in different orders.
  void note_possible_misorder();

  std::optional<Oldest> oldest_incomplete();
  // Does nothing unless a `Tracking` exists, or a second time. Returns whether it has aborted.
  bool abort_if_tracking(const std::string& reason);
  std::optional<std::string> abort_reason();

  // A group is also added when a collective is issued on it while a `Tracking` exists.
  void add_group(const GroupPtr& group);
  // Lets the process go on, and end, although some collectives will never be matched.
  void abort_groups() noexcept;

 private:
  struct Entry;

  static void release_work_that_callers_dropped();

  static std::vector<std::weak_ptr<Entry>>& with_callers_work_;
  int trackings_ = 0;
  int64_t round_ = 0;
  c10::Device device_ = c10::kCPU;
  bool may_be_misordered_ = false;
  std::deque<std::shared_ptr<Entry>> entries_;
  Wait::Clock::time_point progressed_at_;
  std::map<const c10d::ProcessGroup*, c10::weak_intrusive_ptr<c10d::ProcessGroup>> groups_;
  std::atomic<bool> is_aborted_ = false;
  std::string abort_reason_;
};

// If the host itself waits for the collective, or a CUDA graph captures it, only its group is
// noted.
class CollectivesInFlight::Launch {
 public:
  Launch(const GroupPtr& group, bool is_on_device);
  Launch(const Launch&) = delete;
  ~Launch();

  // At most one of these is called. With none, the collective counts as complete from now on.
  void ends_with_current_stream();
  // This keeps the collective's tensors allocated until it is seen to be complete, or the
  // `Tracking` ends.
  void ends_with(c10::intrusive_ptr<c10d::Work> work);
  // This keeps them only until the first launch after the caller has let go of the work. The caller
  // has waited by then, so the end of the current stream takes the work's place.
  void ends_with_callers_work(c10::intrusive_ptr<c10d::Work> work);

 private:
  std::shared_ptr<Entry> entry_;
};

}  // namespace flexreduce
