// A buffer between two canaries, for the vendor's library to write into.
#pragma once

#include <cstdlib>
#include <cstring>

namespace npuseal {

class Guarded {
 public:
  explicit Guarded(size_t size) : size_(size), block_(static_cast<char*>(malloc(size + 2 * kCanaryBytes))) {
    if (block_) memset(block_, kCanary, size + 2 * kCanaryBytes);
  }
  ~Guarded() { free(block_); }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  explicit operator bool() const { return block_ != nullptr; }
  char* data() const { return block_ + kCanaryBytes; }

  bool intact() const {
    int changes = 0;
    for (size_t i = 0; i < kCanaryBytes; ++i) changes |= (block_[i] ^ kCanary) | (data()[size_ + i] ^ kCanary);
    return changes == 0;
  }

 private:
  static constexpr size_t kCanaryBytes = 256;
  static constexpr char kCanary = 0x5a;
  size_t size_;
  char* block_;
};

}  // namespace npuseal
