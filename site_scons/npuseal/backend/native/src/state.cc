#include "state.h"

#include <cstring>

namespace npuseal::state {
namespace {

struct Pair {
  uint32_t output, input;
};

Pair pair(uint32_t index) {
  const uint32_t* words = table_words() + step_rows()[index].first_word;
  return {words[0], words[1]};
}

bool is_paired(uint32_t tensor) {
  for (uint32_t i = 0; i < table().step_count; ++i) {
    if (pair(i).input == tensor || pair(i).output == tensor) return true;
  }
  return false;
}

// In its whole frame.
size_t offset_of(uint32_t tensor) {
  size_t offset = 0;
  for (uint32_t i = 0; i < tensor; ++i) {
    if (tensor_rows()[i].role == tensor_rows()[tensor].role) offset += tensor_rows()[i].bytes;
  }
  return offset;
}

// Gives `visit` each tensor's place in a stream's frame, its place in the whole frame, and its size.
// Returns the size of the stream's frame.
template <typename Visit>
size_t each_unpaired(Role role, Visit visit) {
  size_t place = 0;
  for (uint32_t i = 0; i < table().tensor_count; ++i) {
    if (tensor_rows()[i].role != role || is_paired(i)) continue;
    visit(place, offset_of(i), tensor_rows()[i].bytes);
    place += tensor_rows()[i].bytes;
  }
  return place;
}

}  // namespace

size_t frame_bytes(Role role) {
  return each_unpaired(role, [](size_t, size_t, size_t) {});
}

void reset(char* whole_input) {
  for (uint32_t i = 0; i < table().step_count; ++i) {
    const TensorRow& row = tensor_rows()[pair(i).input];
    uint32_t width = row.bytes;
    for (uint32_t axis = 0; axis < row.rank; ++axis) width /= row.shape[axis];
    char* codes = whole_input + offset_of(pair(i).input);
    for (uint32_t at = 0; at < row.bytes; ++at) codes[at] = row.zero_point >> (8 * (at % width));
  }
}

void take(const char* input, char* whole_input) {
  each_unpaired(kInput, [&](size_t from, size_t to, size_t size) { memcpy(whole_input + to, input + from, size); });
}

void give(const char* whole_output, char* output) {
  each_unpaired(kOutput, [&](size_t to, size_t from, size_t size) { memcpy(output + to, whole_output + from, size); });
}

void carry(const char* whole_output, char* whole_input) {
  for (uint32_t i = 0; i < table().step_count; ++i) {
    const auto [output, input] = pair(i);
    memcpy(whole_input + offset_of(input), whole_output + offset_of(output), tensor_rows()[input].bytes);
  }
}

}  // namespace npuseal::state
