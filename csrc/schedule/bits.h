#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

namespace flexreduce {

using Bytes = std::string;

// A set of small numbers, such as parameter indices. It grows as needed, and has no trailing zero
// bytes.
class Bits {
 public:
  Bits() = default;
  explicit Bits(std::string_view bytes) : bytes_(bytes) { trim(); }

  bool operator[](size_t index) const {
    return index / 8 < bytes_.size() && (bytes_[index / 8] >> index % 8 & 1);
  }
  void set(size_t index) {
    if (index / 8 >= bytes_.size()) bytes_.resize(index / 8 + 1);
    bytes_[index / 8] |= static_cast<char>(1 << index % 8);
  }
  void reset(size_t index) {
    if (!(*this)[index]) return;
    bytes_[index / 8] ^= static_cast<char>(1 << index % 8);
    trim();
  }
  bool any() const { return !bytes_.empty(); }
  int count() const {
    int members = 0;
    for (char byte : bytes_) members += __builtin_popcount(static_cast<unsigned char>(byte));
    return members;
  }
  // The set must not be empty.
  int first() const {
    const size_t at = bytes_.find_first_not_of('\0');
    return static_cast<int>(8 * at) + __builtin_ctz(static_cast<unsigned char>(bytes_[at]));
  }
  const Bytes& bytes() const { return bytes_; }
  // With room for the numbers below `end`, which all members must be.
  Bytes padded(size_t end) const { return bytes_ + Bytes((end + 7) / 8 - bytes_.size(), '\0'); }

  bool operator==(const Bits& other) const { return bytes_ == other.bytes_; }
  Bits operator|(const Bits& other) const {
    return combine(other, [](char a, char b) { return a | b; });
  }
  Bits operator&(const Bits& other) const {
    return combine(other, [](char a, char b) { return a & b; });
  }
  Bits operator-(const Bits& other) const {
    return combine(other, [](char a, char b) { return a & ~b; });
  }

  template <class Visit>
  void for_each(Visit&& visit) const {
    for (size_t at = 0; at < bytes_.size(); ++at) {
      for (unsigned rest = static_cast<unsigned char>(bytes_[at]); rest != 0; rest &= rest - 1) {
        visit(static_cast<int>(8 * at) + __builtin_ctz(rest));
      }
    }
  }

 private:
  template <class Operation>
  Bits combine(const Bits& other, Operation operation) const {
    Bits result = *this;
    result.bytes_.resize(std::max(bytes_.size(), other.bytes_.size()));
    for (size_t at = 0; at < result.bytes_.size(); ++at) {
      const char theirs = at < other.bytes_.size() ? other.bytes_[at] : 0;
      result.bytes_[at] = static_cast<char>(operation(result.bytes_[at], theirs));
    }
    result.trim();
    return result;
  }
  void trim() { bytes_.resize(bytes_.find_last_not_of('\0') + 1); }

  Bytes bytes_;
};

}  // namespace flexreduce
