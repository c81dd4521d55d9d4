// The shared-memory transport and its kernels, with threads for ranks.
#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "check.h"
#include "transport/shared_sum.h"

// The threads get one mapping, since a sanitizer cannot tell that two addresses are the same page.
static void* the_mapping = nullptr;
extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);
extern "C" int __real_munmap(void*, size_t);
extern "C" void* __wrap_mmap(void*, size_t, int, int, int, off_t) { return the_mapping; }
extern "C" int __wrap_munmap(void*, size_t) { return 0; }

namespace flexreduce {
namespace {

constexpr int kBuckets = 4, kRounds = 30, kSlots = 5;
constexpr int64_t kCounts[kSlots] = {1, 700, 0, 33, 4099};
constexpr int64_t kTotal = 4833;

bool has_gradient(int rank, int round, int bucket, int slot) {
  return std::minstd_rand(1 + rank * 7919 + round * 131 + bucket * 17 + slot)() / 64 % 3 > 0;
}

float value_of(int rank, int round, int64_t at) { return (rank + 1) * (round + at % 11); }

void sum_on_one_rank(SharedSum& shared, const std::vector<std::shared_ptr<char>>& blocks, int rank,
                     int world, int round) {
  const auto values = [&](int bucket) {
    return blocks[bucket].get() + shared.header_bytes(kSlots);
  };
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    std::vector<float> gradient(kTotal);  // Freed after the post, which must have finished with it.
    for (int64_t at = 0; at < kTotal; ++at) gradient[at] = value_of(rank, round, at);
    std::vector<Span> slots;
    for (int64_t slot = 0, at = 0; slot < kSlots; at += kCounts[slot++]) {
      const float* source = has_gradient(rank, round, bucket, slot) ? &gradient[at] : nullptr;
      slots.push_back({source, values(bucket) + at * sizeof(float), kCounts[slot]});
    }
    shared.post({bucket, blocks[bucket].get(), values(bucket), c10::kFloat, kTotal, 0.25, slots});
  }
  EXPECT(shared.drain().empty());
  for (int bucket = 0; bucket < kBuckets; ++bucket) {
    for (int64_t slot = 0, start = 0; slot < kSlots; start += kCounts[slot++]) {
      int weight = 0;
      for (int peer = 0; peer < world; ++peer) {
        weight += has_gradient(peer, round, bucket, slot) * (peer + 1);
      }
      for (int64_t at = start; weight && at < start + kCounts[slot]; ++at) {
        EXPECT(reinterpret_cast<float*>(values(bucket))[at] == weight * value_of(0, round, at) / 4);
      }
    }
  }
}

void simulate(int world) {
  const int file = memfd_create("ranks", 0);
  const int64_t bytes = int64_t{world} << 20;
  EXPECT(ftruncate(file, bytes) == 0);
  the_mapping = __real_mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::vector<FailOnLongWait> monitors(world);
  std::vector<std::unique_ptr<SharedSum>> sums;
  std::vector<std::vector<std::shared_ptr<char>>> blocks(world);
  for (int rank = 0; rank < world; ++rank) {
    sums.push_back(std::make_unique<SharedSum>(dup(file), rank, world, monitors[rank]));
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      blocks[rank].push_back(sums[rank]->allocate(SharedSum::header_bytes(kSlots) + 4 * kTotal));
    }
  }
  run_ranks(world, [&](int rank) {
    for (int round = 0; round < kRounds; ++round) {
      sum_on_one_rank(*sums[rank], blocks[rank], rank, world, round);
    }
  });
  __real_munmap(the_mapping, bytes);
  close(file);
}

}  // namespace
}  // namespace flexreduce

int main() {
  int runs = 0;
  for (int world : {1, 2, 3, 5, 8, 17}) flexreduce::simulate(world), ++runs;
  std::printf("%d runs passed\n", runs);
}
