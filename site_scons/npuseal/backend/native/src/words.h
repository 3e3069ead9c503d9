// Reads a kernel's constructor arguments from 32-bit words, as backend/kernel.py writes them.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

namespace npuseal {

class Words {
 public:
  explicit Words(const uint32_t* first) : next_(first) {}

  template <typename T>
  std::decay_t<T> take() {
    std::decay_t<T> value;
    read(value);
    return value;
  }

 private:
  template <typename T>
  void read(T& value) {
    value = static_cast<T>(*next_++);
  }
  void read(float& value) { std::memcpy(&value, next_++, sizeof value); }
  template <typename T, size_t N>
  void read(std::array<T, N>& values) {
    for (T& value : values) read(value);
  }
  template <typename T>
  void read(std::vector<T>& values) {
    values = std::vector<T>(*next_++);
    for (T& value : values) read(value);
  }

  const uint32_t* next_;
};

}  // namespace npuseal
