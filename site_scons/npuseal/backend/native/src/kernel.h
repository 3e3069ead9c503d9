// What the generated kernel files share with vx.cc.
#pragma once

#include <new>

#include "table.h"
#include "tim/vx/graph.h"
#include "tim/vx/operation.h"
#include "words.h"

// Policy follows the machine code of these functions, so the optimiser must not merge, clone or inline them.
#define PROVABLE __attribute__((noipa))

#pragma GCC visibility push(hidden)
namespace npuseal::vx {

tim::vx::Graph& graph(uint32_t instance);
void bind(tim::vx::Operation& operation, uint32_t step);

// Policy compares each row's kernel with the plan's. This makes sure that no other kernel is made from the row.
inline Words arguments_of(uint32_t step, uint32_t kernel) {
  const StepRow& row = step_rows()[step];
  if (row.kernel != kernel) __builtin_trap();
  return Words(table_words() + row.first_word + row.input_count + row.output_count);
}

// The graph keeps the operation. Dropping our reference would take virtual calls that policy cannot
// attribute, so it stays in `slot`.
template <typename Kernel, typename... Arguments>
tim::vx::Operation& construct(uint32_t instance, Slot& slot, const Arguments&... arguments) {
  return **new (&slot) std::shared_ptr<Kernel>(graph(instance).CreateOperation<Kernel>(arguments...));
}

}  // namespace npuseal::vx
#pragma GCC visibility pop
