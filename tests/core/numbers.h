// Gradients that are integers, and a wire that checks that all ranks issue the same collectives.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "check.h"
#include "schedule/round.h"

namespace flexreduce {

using Gradients = std::map<int, int64_t>;  // By parameter. One that is absent is None.

using Turn = int;

class Wire {
 public:
  explicit Wire(int world) : issued_(world) {}

  // A collective matches its peers by order alone, so they must name the same parameters.
  Turn start_sum(int rank, const Gradients& values) {
    const std::lock_guard lock(mutex_);
    const Turn turn = issued_[rank]++;
    Gradients& sum = sums_[turn].values;
    for (const auto& [parameter, value] : values) {
      EXPECT(sums_[turn].ranks == 0 || sum.count(parameter));
      sum[parameter] += value;
    }
    EXPECT(sum.size() == values.size());
    if (++sums_[turn].ranks == issued_.size()) changed_.notify_all();
    return turn;
  }

  Gradients finish_sum(Turn turn) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return sums_[turn].ranks == issued_.size(); });
    return sums_[turn].values;
  }

 private:
  struct Sum {
    size_t ranks = 0;
    Gradients values;
  };

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> issued_;
  std::map<Turn, Sum> sums_;
};

class Numbers final : public GradientMover {
 public:
  Numbers(const Schedule& schedule, Wire& wire, int rank)
      : schedule_(schedule), wire_(wire), rank_(rank) {}

  Bits with_gradient() override {
    Bits held;
    for (const auto& entry : unsent) held.set(entry.first);
    return held;
  }
  Bits removed() override { return {}; }
  void pack_early(int) override {}
  void pack_divided(int bucket, const Bits& sure_to_travel, double) override {
    EXPECT(!launched_[bucket]);
    for (int parameter : schedule_.layout().buckets()[bucket].parameters) {
      if (sure_to_travel[parameter]) pack(parameter);
    }
  }
  void pack(int parameter) {
    if (unsent.count(parameter) && !packed_.count(parameter)) packed_[parameter] = take(parameter);
  }
  void do_own_share() override {}
  Bits rows_looked_up(int) override { return {}; }
  void sum_rows(const Rows&, double) override {}
  std::vector<GradientSpec> agree_on_new_parameters() override { return schedule_.specs(); }

  size_t launches() const { return launched_.count(); }
  size_t launches_before_close = 0;

  void launch(int bucket, const Plan& plan, double) override {
    EXPECT(!launched_[bucket]);
    launched_.set(bucket);
    Gradients summed;
    for (int parameter : schedule_.layout().buckets()[bucket].parameters) {
      const bool is_taken = plan[parameter] && plan.takes_from(rank_, parameter);
      EXPECT(is_taken || !packed_.count(parameter));
      if (is_taken) pack(parameter);
      if (packed_.count(parameter)) sent_.set(parameter);
      if (plan[parameter]) summed[parameter] = sent_[parameter] ? packed_[parameter] : 0;
    }
    check_transfers(bucket, plan);
    if (!summed.empty()) turns_.push_back(wire_.start_sum(rank_, summed));
  }

  std::optional<std::string> fill_close_message(CloseMessage& message) override {
    message.sent = sent_;
    message.leftover = with_gradient();
    return std::nullopt;
  }

  void publish(const Bits& sent) override {
    for (Turn turn : turns_) {
      for (const auto& [parameter, sum] : wire_.finish_sum(turn)) {
        if (sent[parameter]) published[parameter] = sum;
      }
    }
  }

  void repair(const Bits& dense, const Bits&, double, Batching) override {
    Gradients values;
    dense.for_each([&](int parameter) { values[parameter] = take(parameter); });
    for (const auto& [parameter, sum] : wire_.finish_sum(wire_.start_sum(rank_, values))) {
      published[parameter] += sum;
    }
  }

  Gradients unsent;
  Gradients published;

 private:
  // Each planned slot is in one transfer, which has its root, and no other slot is in any.
  void check_transfers(int bucket, const Plan& plan) const {
    const std::vector<Transfer> transfers = plan.transfers(schedule_.layout(), bucket);
    EXPECT(transfers.size() <= Plan::kMostTransfersPerBucket);
    for (int parameter : schedule_.layout().buckets()[bucket].parameters) {
      const Slot& slot = schedule_.layout().slot(parameter);
      int64_t covered = 0;
      for (const auto& [root, runs] : transfers) {
        for (const Run& run : runs) {
          const int64_t overlap = std::min(run.offset + run.count, slot.offset + slot.count) -
                                  std::max(run.offset, slot.offset);
          if (overlap <= 0) continue;
          covered += overlap;
          EXPECT(plan.takes_from(rank_, parameter) == (root.value_or(rank_) == rank_));
        }
      }
      EXPECT(covered == (plan[parameter] ? slot.count : 0));
    }
  }

  int64_t take(int parameter) {
    const auto entry = unsent.extract(parameter);
    return entry ? entry.mapped() : 0;
  }

  const Schedule& schedule_;
  Wire& wire_;
  const int rank_;
  Bits launched_;
  Bits sent_;
  Gradients packed_;
  std::vector<Turn> turns_;
};

}  // namespace flexreduce
