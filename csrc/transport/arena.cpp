#include "transport/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace flexreduce {

Arena::Arena(int descriptor, int rank, int world) : descriptor_(descriptor), owner_(getpid()) {
  total_bytes_ = lseek(descriptor, 0, SEEK_END);
  region_bytes_ = total_bytes_ / world;
  region_start_ = rank * region_bytes_;
  void* base = mmap(nullptr, total_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE,
                    descriptor, 0);
  if (base == MAP_FAILED) {
    const int error = errno;
    close(descriptor);
    throw std::system_error(error, std::generic_category(), "mmap");
  }
  madvise(base, total_bytes_, MADV_DONTDUMP);  // A core dump would fill in every hole.
  base_ = static_cast<char*>(base);
}

Arena::~Arena() {
  munmap(base_, total_bytes_);
  close(descriptor_);
}

std::shared_ptr<char> Arena::allocate(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  bytes = (bytes + page - 1) / page * page;
  const std::lock_guard lock(mutex_);
  int64_t offset = region_start_;
  for (const auto& [start, size] : blocks_) {
    if (start - offset >= bytes) break;
    offset = start + size;
  }
  if (offset + bytes > region_start_ + region_bytes_) return nullptr;
  // Pages are claimed now: touching one that the file system cannot supply would be a SIGBUS.
  while (fallocate(descriptor_, 0, offset, bytes) != 0) {
    if (errno != EINTR) return nullptr;
  }
  blocks_[offset] = bytes;
  prefault(at(offset), bytes);
  return {at(offset), [self = shared_from_this(), offset](char*) { self->release(offset); }};
}

void Arena::prefault(char* start, int64_t bytes) const {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE. Before Linux 5.14 it fails harmlessly.
  const int64_t skew = offset_of(start) % sysconf(_SC_PAGESIZE);
  if (bytes > 0) madvise(start - skew, bytes + skew, kPopulateWrite);
}

void Arena::release(int64_t offset) {
  // A forked child must not wipe its parent's gradients, and peers may still read the first block.
  if (getpid() != owner_ || offset == region_start_) return;
  const std::lock_guard lock(mutex_);
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, blocks_[offset]);
  blocks_.erase(offset);
}

}  // namespace flexreduce
