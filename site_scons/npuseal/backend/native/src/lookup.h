// The CPU path of an elementwise graph, from the table that backend/lookup.py computes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace npuseal {

inline void look_up(const uint8_t* table, size_t table_bytes, const void* input, void* output, size_t count) {
  const size_t stride = table_bytes == 256 ? 0 : 256;
  for (size_t i = 0; i < count; ++i) {
    static_cast<uint8_t*>(output)[i] = table[i * stride + static_cast<const uint8_t*>(input)[i]];
  }
}

}  // namespace npuseal
