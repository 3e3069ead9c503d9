// All that a program may ask of the vendor's libraries. An instance is one graph with its own tensors; its number
// is below kInstances, and picks its static slots. Calls must not overlap.
#pragma once

#include "table.h"

#pragma GCC visibility push(hidden)
namespace npuseal::vx {

int probe_device();                                // 0, or why the NPU's device node cannot be opened
bool create_graph(uint32_t instance);              // with every tensor of the table
void add_nbg(uint32_t instance, const char* nbg);  // the bytes must stay until release
bool prepare(uint32_t instance);  // only once: after a failure, TIM-VX answers a second call with success
bool set_input(uint32_t instance, uint32_t tensor, const void* data);
bool run(uint32_t instance);
bool get_output(uint32_t instance, uint32_t tensor, void* data);
void release(uint32_t instance);  // all that was made, even by a call that failed

// Compiling, which uses instance 0.
bool measure_nbg(size_t* size);
bool write_nbg(void* buffer, size_t* size);

}  // namespace npuseal::vx
#pragma GCC visibility pop
