#include "transport/shared_sum.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <system_error>

namespace flexreduce {
namespace {

constexpr int kCacheLine = 64;
constexpr int kMostSharedBuckets = 8000;
constexpr int64_t kPrivate = -1;
constexpr double kSpinSeconds = 100e-6;  // About what it costs to sleep and be woken.

struct BlockHeader {
  double weight;

  char* present() { return reinterpret_cast<char*>(this + 1); }
};

}  // namespace

// Counts buckets since the start, and may wrap around.
struct alignas(kCacheLine) SharedSum::Counter {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;

  bool has_reached(uint32_t count) const { return static_cast<int32_t>(value - count) >= 0; }

  void advance_to(uint32_t count) {
    value = count;
    if (sleepers > 0) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  void sleep_short_of(uint32_t count) {
    const timespec timeout{0, std::chrono::nanoseconds(Wait::kTick).count()};
    ++sleepers;
    const uint32_t seen = value;
    if (!has_reached(count)) syscall(SYS_futex, &value, FUTEX_WAIT, seen, &timeout, nullptr, 0);
    --sleepers;
  }
};

// What a rank shows its peers. A rank writes a bucket's entry again only in the next round, and
// that starts after every peer has summed this one.
struct SharedSum::Board {
  Counter posted;
  Counter summed;
  int64_t blocks[kMostSharedBuckets];
};

SharedSum::SharedSum(int descriptor, int rank, int world, WaitMonitor& monitor)
    : rank_(rank),
      world_(world),
      monitor_(monitor),
      arena_(std::make_shared<Arena>(descriptor, rank, world)),
      own_board_(arena_->allocate(sizeof(Board))) {
  if (!own_board_) throw std::system_error(ENOSPC, std::generic_category(), "fallocate");
}

SharedSum::Board& SharedSum::board(int rank) const {
  return *reinterpret_cast<Board*>(arena_->region(rank));
}

int64_t SharedSum::header_bytes(size_t slots) {
  return (sizeof(BlockHeader) + slots + kCacheLine - 1) / kCacheLine * kCacheLine;
}

bool SharedSum::all_have_posted(uint32_t count, int except) const {
  for (int rank = 0; rank < world_; ++rank) {
    if (rank != except && !board(rank).posted.has_reached(count)) return false;
  }
  return true;
}

bool SharedSum::is_shared_by_all(int bucket) const {
  if (bucket >= kMostSharedBuckets) return false;
  for (int rank = 0; rank < world_; ++rank) {
    if (board(rank).blocks[bucket] == kPrivate) return false;
  }
  return true;
}

std::pair<char*, char*> SharedSum::slice_of(const PostedBucket& posted) const {
  const int64_t bytes = posted.count * c10::elementSize(posted.dtype);
  const int64_t lines = (bytes + kCacheLine - 1) / kCacheLine;
  const auto edge = [&](int rank) { return posted.values + lines * rank / world_ * kCacheLine; };
  return {edge(rank_), edge(rank_ + 1)};
}

void SharedSum::post(PostedBucket posted) {
  if (posted.bucket < kMostSharedBuckets) {
    board(rank_).blocks[posted.bucket] = posted.block ? arena_->offset_of(posted.block) : kPrivate;
  }
  if (auto* header = reinterpret_cast<BlockHeader*>(posted.block)) {
    header->weight = posted.weight;
    char* present = header->present();
    for (const Span& slot : posted.slots) *present++ = slot.source != nullptr;
  }
  // The last rank to post can sum its slice at once, straight from the gradients.
  copy_in(posted, all_have_posted(posted_ + 1, rank_) && is_shared_by_all(posted.bucket));
  board(rank_).posted.advance_to(++posted_);
  waiting_.push_back(std::move(posted));
  sum_posted();
}

void SharedSum::copy_in(PostedBucket& posted, bool leave_own_slice) const {
  const auto [slice_start, slice_end] = slice_of(posted);
  const int64_t width = c10::elementSize(posted.dtype);
  for (Span& slot : posted.slots) {
    if (slot.source == nullptr || slot.source == slot.target) continue;
    char* const start = static_cast<char*>(slot.target);
    char* const end = start + slot.count * width;
    const auto copy = [&](char* from, char* to) {
      if (from >= to) return;
      std::memcpy(from, static_cast<const char*>(slot.source) + (from - start), to - from);
    };
    if (leave_own_slice) {
      copy(start, std::min(end, slice_start));
      copy(std::max(start, slice_end), end);
    } else {
      copy(start, end);
      slot.source = slot.target;
    }
  }
}

void SharedSum::sum_posted() {
  while (!waiting_.empty() && all_have_posted(summed_ + 1)) {
    if (is_shared_by_all(waiting_.front().bucket)) {
      sum_slice(waiting_.front());
    } else {
      declined_.push_back(std::move(waiting_.front()));
    }
    waiting_.pop_front();
    board(rank_).summed.advance_to(++summed_);
  }
}

void SharedSum::sum_slice(const PostedBucket& posted) {
  const auto [slice_start, slice_end] = slice_of(posted);
  const int64_t width = c10::elementSize(posted.dtype);
  std::vector<char*> blocks;
  for (int rank = 0; rank < world_; ++rank) {
    blocks.push_back(arena_->at(board(rank).blocks[posted.bucket]));
  }
  if (prefaulted_.size() <= static_cast<size_t>(posted.bucket))
    prefaulted_.resize(posted.bucket + 1);
  if (std::exchange(prefaulted_[posted.bucket], blocks) != blocks) {
    const int64_t bytes = std::min(slice_end, posted.values + posted.count * width) - slice_start;
    for (char* block : blocks) arena_->prefault(block + (slice_start - posted.block), bytes);
  }
  std::vector<Term> terms;
  std::vector<void*> targets(world_);
  for (size_t position = 0; position < posted.slots.size(); ++position) {
    const Span& slot = posted.slots[position];
    char* const slot_start = static_cast<char*>(slot.target);
    char* const start = std::max(slot_start, slice_start);
    char* const end = std::min(slot_start + slot.count * width, slice_end);
    if (start >= end) continue;
    terms.clear();
    for (int rank = 0; rank < world_; ++rank) {
      auto* header = reinterpret_cast<BlockHeader*>(blocks[rank]);
      targets[rank] = blocks[rank] + (start - posted.block);
      if (!header->present()[position]) continue;
      const void* values = targets[rank];
      if (rank == rank_) values = static_cast<const char*>(slot.source) + (start - slot_start);
      terms.push_back({values, header->weight});
    }
    if (!terms.empty()) weighted_sum(posted.dtype, (end - start) / width, terms, targets);
  }
}

std::vector<SharedSum::PostedBucket> SharedSum::drain() {
  while (!waiting_.empty()) {
    await(&Board::posted, summed_ + 1);
    sum_posted();
  }
  await(&Board::summed, posted_);
  return std::exchange(declined_, {});
}

void SharedSum::await(Counter Board::* counter, uint32_t count) {
  Wait wait(monitor_);
  for (int rank = 0; rank < world_; ++rank) {
    Counter& theirs = board(rank).*counter;
    while (!theirs.has_reached(count)) {
      if (wait.seconds() < kSpinSeconds) continue;
      theirs.sleep_short_of(count);
      wait.tick(rank);
    }
  }
}

}  // namespace flexreduce
