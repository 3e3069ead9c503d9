// Loads the one pinned NBG and runs frames through it. A frame is its tensors' bytes, end to end.
// Instances are those of vx.h, and calls must not overlap.
#pragma once

#include <sys/types.h>

#include "npuseal_types.h"
#include "table.h"

#pragma GCC visibility push(hidden)
namespace npuseal::npu {

size_t frame_bytes(Role role);
ssize_t read_all(int descriptor, void* data, size_t size);  // short only at the end of the file

// An instance is taken from a successful load until stop, which frees all that it holds.
bool is_taken(uint32_t instance);
npuseal_status load(uint32_t instance, const char* folder);  // keeps folder/graph.nb only if it is the pinned one
npuseal_status start(uint32_t instance);  // hands those same bytes to the driver
void stop(uint32_t instance);

npuseal_status put(uint32_t instance, const char* input);
npuseal_status run(uint32_t instance);
npuseal_status get(uint32_t instance, char* output);

inline npuseal_status infer(uint32_t instance, const char* input, char* output) {
  if (npuseal_status status = put(instance, input)) return status;
  if (npuseal_status status = run(instance)) return status;
  return get(instance, output);
}

}  // namespace npuseal::npu
#pragma GCC visibility pop
