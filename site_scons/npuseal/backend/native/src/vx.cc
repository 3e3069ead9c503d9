// Every virtual call into TIM-VX is here, one to a function, on an object held in static storage.
// That lets policy tell Graph::CompileToBinary from the Tensor method at the same vtable offset:
// it sees which call filled the slot that the receiver is loaded from.
#include "vx.h"

#include "galcore.h"
#include "kernel.h"
#include "tim/vx/context.h"
#include "tim/vx/ops/nbg.h"
#include "tim/vx/tensor.h"

// A device's libstdc++ is too old to have these two. Only code from before GCC 9 calls the second.
asm(".hidden _ZSt28__throw_bad_array_new_lengthv");
void std::__throw_bad_array_new_length() { __builtin_trap(); }
asm(".hidden _ZNSt19_Sp_make_shared_tag5_S_eqERKSt9type_info");
bool std::_Sp_make_shared_tag::_S_eq(const std::type_info&) noexcept { return false; }

namespace tim::vx {
int TranslateQuantType(QuantType type);  // every release exports it, and gives 1 for fixed point
}

namespace npuseal::vx {
namespace {

using namespace tim::vx;

Slot context_slots[kInstances], graph_slots[kInstances];

template <typename T>
std::shared_ptr<T>& held(Slot& slot) {
  static_assert(sizeof(std::shared_ptr<T>) == sizeof(Slot));
  return *std::launder(reinterpret_cast<std::shared_ptr<T>*>(&slot));
}

Slot& tensor_slot(uint32_t instance, uint32_t index) { return tensor_slots[instance * table().tensor_count + index]; }

std::shared_ptr<Tensor>& tensor(uint32_t instance, uint32_t index) {
  return held<Tensor>(tensor_slot(instance, index));
}

Quantization quantization_of(const TensorRow& row) {
  if (row.quantisation == kUnquantised) return {};
  if (row.quantisation == kFixedPoint) {
    // TIM-VX 1.2.6 moved this type from 3 to 4 and changed nothing else that can be seen, so the library is asked.
    return {QuantType(TranslateQuantType(QuantType(3)) == 1 ? 3 : 4), static_cast<int8_t>(row.position)};
  }
  Words words(table_words() + row.first_scale);
  if (row.channel_axis == kNone) {
    return {QuantType::ASYMMETRIC, words.take<float>(), static_cast<int32_t>(row.zero_point)};
  }
  std::vector<float> scales(row.scale_count);
  for (float& scale : scales) scale = words.take<float>();
  return {QuantType::SYMMETRIC_PER_CHANNEL, static_cast<int32_t>(row.channel_axis), scales,
          std::vector<int32_t>(row.scale_count)};
}

TensorSpec spec_of(const TensorRow& row) {
  static constexpr DataType kTypes[] = {DataType::UINT8, DataType::INT8,    DataType::INT16,
                                        DataType::INT32, DataType::FLOAT16, DataType::FLOAT32};
  static constexpr TensorAttribute kRoles[] = {INPUT, OUTPUT, CONSTANT, TRANSIENT};
  return {kTypes[row.type], ShapeType(row.shape, row.shape + row.rank), kRoles[row.role],
          quantization_of(row)};
}

// A std::shared_ptr's control block. No other thread shares these objects.
struct Counts {
  void* vtable;
  int owners, watchers;  // all the owners together are one watcher
};
static_assert(sizeof(Counts) == sizeof(std::_Sp_counted_base<>));

std::_Sp_counted_base<>* volatile& block_of(Slot& slot) {
  return reinterpret_cast<std::_Sp_counted_base<>* volatile*>(&slot)[1];
}

// What a std::shared_ptr's destructor does. The real one calls through a helper that policy cannot follow.
__attribute__((always_inline)) inline void release_slot(Slot& slot) {
  auto* block = block_of(slot);
  block_of(slot) = nullptr;
  auto* counts = reinterpret_cast<volatile Counts*>(block);
  if (!block || --counts->owners != 0) return;
  block->_M_dispose();
  if (--counts->watchers == 0) block->_M_destroy();
}

PROVABLE void release_tensor(uint32_t instance, uint32_t index) { release_slot(tensor_slot(instance, index)); }

PROVABLE void new_context(uint32_t instance) {
  new (&context_slots[instance]) std::shared_ptr<Context>(Context::Create());
}

PROVABLE void new_graph(uint32_t instance) {
  new (&graph_slots[instance]) std::shared_ptr<Graph>(held<Context>(context_slots[instance])->CreateGraph());
}

PROVABLE void new_tensor(uint32_t instance, uint32_t index, const TensorSpec& spec, const void* data) {
  new (&tensor_slot(instance, index)) std::shared_ptr<Tensor>(graph(instance).CreateTensor(spec, data));
}

}  // namespace

Graph& graph(uint32_t instance) { return *held<Graph>(graph_slots[instance]); }

PROVABLE bool create_graph(uint32_t instance) {
  new_context(instance);
  if (!held<Context>(context_slots[instance])) return false;
  new_graph(instance);
  if (!held<Graph>(graph_slots[instance])) return false;
  for (uint32_t index = 0; index < table().tensor_count; ++index) {
    const TensorRow& row = tensor_rows()[index];
    const char* data = row.role == kConstant ? weights() + row.weights_offset : nullptr;
    new_tensor(instance, index, spec_of(row), data);
    if (!tensor(instance, index)) return false;
  }
  return true;
}

PROVABLE void bind(Operation& operation, uint32_t step) {
  const StepRow& row = step_rows()[step];
  const uint32_t* index = table_words() + row.first_word;
  for (uint32_t i = 0; i < row.input_count; ++i) operation.BindInput(tensor(0, *index++));
  for (uint32_t i = 0; i < row.output_count; ++i) operation.BindOutput(tensor(0, *index++));
}

PROVABLE void add_nbg(uint32_t instance, const char* nbg) {
  Slot slot;
  const size_t inputs = table().input_count, outputs = table().output_count;
  Operation& operation = construct<ops::NBG>(instance, slot, nbg, inputs, outputs);
  for (uint32_t i = 0; i < inputs; ++i) operation.BindInput(tensor(instance, i));
  for (uint32_t i = 0; i < outputs; ++i) operation.BindOutput(tensor(instance, inputs + i));
  --reinterpret_cast<volatile Counts*>(block_of(slot))->owners;  // the graph is the other owner, and frees it
}

PROVABLE bool measure_nbg(size_t* size) { return graph(0).CompileToBinary(nullptr, size); }

PROVABLE bool write_nbg(void* buffer, size_t* size) { return graph(0).CompileToBinary(buffer, size); }

PROVABLE bool prepare(uint32_t instance) { return graph(instance).Compile(); }

PROVABLE bool set_input(uint32_t instance, uint32_t index, const void* data) {
  return tensor(instance, index)->CopyDataToTensor(data, tensor_rows()[index].bytes);
}

PROVABLE bool run(uint32_t instance) { return graph(instance).Run(); }

PROVABLE bool get_output(uint32_t instance, uint32_t index, void* data) {
  return tensor(instance, index)->CopyDataFromTensor(data);
}

PROVABLE void release(uint32_t instance) {
  for (uint32_t index = 0; index < table().tensor_count; ++index) release_tensor(instance, index);
  release_slot(graph_slots[instance]);
  release_slot(context_slots[instance]);
}

}  // namespace npuseal::vx
