#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(hidden)
namespace npuseal {

void sha256(const void* data, size_t size, uint8_t (&digest)[32]);

}  // namespace npuseal
#pragma GCC visibility pop
