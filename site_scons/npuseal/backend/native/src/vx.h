// All that a program may ask of TIM-VX. There is one graph at a time.
#pragma once

#include "table.h"

#pragma GCC visibility push(hidden)
namespace npuseal::vx {

bool create_graph();  // with every tensor of the table
void add_nbg(const char* nbg);

bool measure_nbg(size_t* size);
bool write_nbg(void* buffer, size_t* size);

bool prepare();  // only once: after a failure, TIM-VX answers a second call with success
bool set_input(uint32_t tensor, const void* data);
bool run();
bool get_output(uint32_t tensor, void* data);
void release();  // the graph, with all that the driver holds for it, and the context

}  // namespace npuseal::vx
#pragma GCC visibility pop
