// A *transport* sums buckets across the ranks. Each has a .cpp file in this folder, and the code
// that moves gradients knows of it only through this interface.
//
// In a round, every rank calls `start` for the same buckets in the same order, then `do_own_share`,
// then `finish`. Rows, and late and sparse gradients, never come here: they always use the process
// group.
#pragma once

#include <c10/util/FunctionRef.h>

#include <torch/csrc/distributed/c10d/comm.hpp>

#include "host/group.h"
#include "kernels/span.h"
#include "schedule/schedule.h"

namespace flexreduce {

constexpr int64_t kMiB = 1 << 20;

// What connects the ranks. It is read from the machine's topology and never timed, so that a rerun
// has the same buckets, and so the same bits.
enum class Interconnect {
  kSeveralHosts,
  kOneHost,  // And nothing more is known.
  kPcie,     // One host, on which some two of the cards have no NVLink between them.
  kNvlink,
};

// What a transport may want to know to choose its bucket sizes. It is the same on every rank.
struct Setting {
  // The user's bucket sizes, or else those given here.
  std::vector<int64_t> capacities_or(std::vector<int64_t> suitable) const {
    return requested_capacities.empty() ? suitable : requested_capacities;
  }

  std::vector<int64_t> requested_capacities;
  bool is_all_on_cpu;
  Interconnect interconnect;
  bool uses_gloo;  // For the device of the first parameter.
};

struct Abilities {
  // A gradient that misses its bucket may be summed on the process group and added.
  bool allows_repair = true;
  // Buckets may be freed between steps, as `lazy_bucket_allocation` asks.
  bool allows_freeing_buckets = true;
  bool needs_cpu_tensors = false;
  // A slot may hold its divided gradient before `start`, and then has no span.
  bool takes_packed_slots = false;
  // The group has one rank, and the other replicas are reached in a way that only this knows.
  bool averages_beyond_group = false;
};

struct CommHookUse {
  bool keeps_first_layout;     // As in Policy.
  bool averages_beyond_group;  // As in Abilities.
};

struct BucketMember {
  at::Tensor parameter;
  c10::IntArrayRef gradient_sizes;
};

// A bucket whose gradients are not yet in it, so that a transport can combine the copy with other
// work. The gradients, and all that this refers to, last only until `start` returns.
struct OutgoingBucket {
  // Writes each gradient times `factor` to its slot in `flat`, and zeros for a missing one.
  void pack(double factor) const;

  int index;
  const Layout& layout;
  const Plan& plan;
  const at::Tensor& flat;
  c10::ScalarType gradient_dtype;
  std::vector<Span> spans;  // From a gradient, or null, to each slot that is still to be written.
  double scale;             // One over the divisor.
  double hook_scale;        // For a comm hook, which divides by the group's size.
  c10::function_ref<BucketMember(int parameter)> member;
};

class Transport {
 public:
  virtual ~Transport() = default;

  // As `Stats.transport` shows it.
  virtual const char* name() const = 0;
  const Abilities& abilities() const { return abilities_; }
  // How buckets are to be laid out and planned.
  virtual Policy policy(const Setting& setting) const = 0;
  // A bucket's memory, zeroed, because the padding between slots travels and must hold no NaN.
  virtual at::Tensor allocate(const Bucket& bucket, const c10::TensorOptions& options);

  // Begins to put the mean of the planned slots into `flat`. It never waits for another rank.
  virtual void start(OutgoingBucket bucket) = 0;
  // Does the work that other ranks are waiting for, before this rank waits for their hosts.
  virtual void do_own_share() {}
  // Afterwards, work on the current streams sees the mean in every bucket that was started.
  virtual void finish() = 0;

  // True on every rank or on none. The reducer then changes to the process group.
  virtual bool has_run_out_of_memory() const { return false; }

 protected:
  Abilities abilities_;  // The constructor sets those that differ.
};

std::unique_ptr<Transport> make_process_group_transport(Group& group);
// Takes ownership of the descriptor. Throws std::system_error if its file cannot be used.
std::unique_ptr<Transport> make_shared_memory_transport(int descriptor, Group& group,
                                                        WaitMonitor& monitor);
std::unique_ptr<Transport> make_comm_hook_transport(std::unique_ptr<c10d::CommHookInterface> hook,
                                                    CommHookUse use, Group& group);

}  // namespace flexreduce
