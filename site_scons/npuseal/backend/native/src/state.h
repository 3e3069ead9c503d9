// Carries a graph's state from frame to frame, as graph/state.py does on the host.
// A whole frame is one of npu.h. A stream's frame leaves the state out.
#pragma once

#include "table.h"

#pragma GCC visibility push(hidden)
namespace npuseal::state {

inline bool exists() { return table().step_count != 0; }
size_t frame_bytes(Role role);  // of a stream's frame

// The state lives in the whole input frame.
void reset(char* whole_input);
void take(const char* input, char* whole_input);
void give(const char* whole_output, char* output);
void carry(const char* whole_output, char* whole_input);

}  // namespace npuseal::state
#pragma GCC visibility pop
