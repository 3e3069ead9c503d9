// The constant tables that describe one graph. backend/table.py computes them, and policy reads them back
// out of the finished binary.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(hidden)
namespace npuseal {

enum Role : uint32_t { kInput, kOutput, kConstant, kTransient };
enum Quantisation : uint32_t { kUnquantised, kAffine, kFixedPoint };
constexpr uint32_t kNone = 0xffffffff;
constexpr uint32_t kInstances = 64;  // how many times the graph can be on the NPU at once

struct TensorRow {
  uint32_t role, type, rank, shape[6], bytes;
  uint32_t scale_count, first_scale, zero_point, channel_axis, weights_offset;
  uint32_t quantisation, position;
};

// From first_word on: the step's input tensors, its output tensors, then its constructor's arguments.
// In a runner or a library, each step is a pair of state: it reads an output, writes an input, and has no kernel.
struct StepRow {
  uint32_t input_count, output_count, first_word, kernel;
};

// The tensors follow it (inputs, outputs, then the rest), then the steps, then the words.
struct Header {
  char magic[8];
  uint32_t tensor_count, step_count, word_count, input_count, output_count, watchdog_seconds;
};

// The constants' bytes follow it.
struct Weights {
  char magic[8];
  uint64_t size;
};

// The only NBG that a runner will load.
struct Pin {
  char magic[8];
  uint64_t size;
  uint8_t sha256[32];
};

// Room for a std::shared_ptr whose destructor never runs unasked.
struct alignas(16) Slot {
  unsigned char bytes[16];
};

// The generated file defines these.
extern const Header table_start[] asm("npuseal_table");
extern const Weights weights_start[] asm("npuseal_weights");
extern const Pin pin;
extern const char description[];
extern Slot tensor_slots[];  // each instance's in turn
void add_operations();

template <typename Next, typename Last>
const Next* after(const Last* first, size_t count) {
  return reinterpret_cast<const Next*>(first + count);
}

inline const Header& table() { return *table_start; }
inline const char* weights() { return after<char>(weights_start, 1); }
inline const TensorRow* tensor_rows() { return after<TensorRow>(table_start, 1); }
inline const StepRow* step_rows() { return after<StepRow>(tensor_rows(), table().tensor_count); }
inline const uint32_t* table_words() { return after<uint32_t>(step_rows(), table().step_count); }

}  // namespace npuseal
#pragma GCC visibility pop
