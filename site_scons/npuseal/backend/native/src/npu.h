// Loads the one pinned NBG and runs frames through it. A frame is its tensors' bytes, end to end.
#pragma once

#include <sys/types.h>

#include "table.h"

#pragma GCC visibility push(hidden)
namespace npuseal::npu {

using Error = const char*;  // null on success
extern const char kNotFound[];

size_t frame_bytes(Role role);
ssize_t read_all(int descriptor, void* data, size_t size);  // short only at the end of the file

Error load(const char* folder);  // reads folder/graph.nb, and keeps it only if it is the pinned one
Error start();                   // hands those same bytes to TIM-VX
Error put(const char* input);
Error run();
Error get(char* output);

inline Error infer(const char* input, char* output) {
  if (Error error = put(input)) return error;
  if (Error error = run()) return error;
  return get(output);
}

}  // namespace npuseal::npu
#pragma GCC visibility pop
