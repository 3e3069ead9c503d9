// Every virtual call into TIM-VX is here, one to a function, on an object held in static storage.
// That lets policy tell Graph::CompileToBinary from the Tensor method at the same vtable offset:
// it sees which call filled the slot that the receiver is loaded from.
#include "vx.h"

#include "kernel.h"
#include "tim/vx/context.h"
#include "tim/vx/ops/nbg.h"
#include "tim/vx/tensor.h"

// A device's libstdc++ is too old to have these two. Only code from before GCC 9 calls the second.
asm(".hidden _ZSt28__throw_bad_array_new_lengthv");
void std::__throw_bad_array_new_length() { __builtin_trap(); }
asm(".hidden _ZNSt19_Sp_make_shared_tag5_S_eqERKSt9type_info");
bool std::_Sp_make_shared_tag::_S_eq(const std::type_info&) noexcept { return false; }

namespace npuseal::vx {
namespace {

using namespace tim::vx;

Slot context_slot, graph_slot;

template <typename T>
std::shared_ptr<T>& held(Slot& slot) {
  static_assert(sizeof(std::shared_ptr<T>) == sizeof(Slot));
  return *std::launder(reinterpret_cast<std::shared_ptr<T>*>(&slot));
}

std::shared_ptr<Tensor>& tensor(uint32_t index) { return held<Tensor>(tensor_slots[index]); }

Quantization quantization_of(const TensorRow& row) {
  if (row.quantisation == kUnquantised) return {};
  if (row.quantisation == kFixedPoint) return {QuantType::DYNAMIC_FIXED_POINT, static_cast<int8_t>(row.position)};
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

// What the last owner's destructor does. The real one calls through a helper that policy cannot follow.
__attribute__((always_inline)) inline void release_slot(Slot& slot) {
  auto* block = reinterpret_cast<std::_Sp_counted_base<>* const volatile*>(&slot)[1];
  if (block->_M_get_use_count() != 1) return;
  block->_M_dispose();
  block->_M_destroy();
}

PROVABLE void new_context() { new (&context_slot) std::shared_ptr<Context>(Context::Create()); }

PROVABLE void new_graph() {
  new (&graph_slot) std::shared_ptr<Graph>(held<Context>(context_slot)->CreateGraph());
}

PROVABLE void new_tensor(uint32_t index, const TensorSpec& spec, const void* data) {
  new (&tensor_slots[index]) std::shared_ptr<Tensor>(held<Graph>(graph_slot)->CreateTensor(spec, data));
}

}  // namespace

Graph& graph() { return *held<Graph>(graph_slot); }

PROVABLE bool create_graph() {
  new_context();
  if (!held<Context>(context_slot)) return false;
  new_graph();
  if (!held<Graph>(graph_slot)) return false;
  for (uint32_t index = 0; index < table().tensor_count; ++index) {
    const TensorRow& row = tensor_rows()[index];
    const char* data = row.role == kConstant ? weights() + row.weights_offset : nullptr;
    new_tensor(index, spec_of(row), data);
    if (!tensor(index)) return false;
  }
  return true;
}

PROVABLE void bind(Operation& operation, uint32_t step) {
  const StepRow& row = step_rows()[step];
  const uint32_t* index = table_words() + row.first_word;
  for (uint32_t i = 0; i < row.input_count; ++i) operation.BindInput(tensor(*index++));
  for (uint32_t i = 0; i < row.output_count; ++i) operation.BindOutput(tensor(*index++));
}

PROVABLE void add_nbg(const char* nbg) {
  Slot slot;
  Operation& operation = construct<ops::NBG>(slot, nbg, size_t{table().input_count}, size_t{table().output_count});
  for (uint32_t i = 0; i < table().input_count; ++i) operation.BindInput(tensor(i));
  for (uint32_t i = 0; i < table().output_count; ++i) operation.BindOutput(tensor(table().input_count + i));
}

PROVABLE bool measure_nbg(size_t* size) { return held<Graph>(graph_slot)->CompileToBinary(nullptr, size); }

PROVABLE bool write_nbg(void* buffer, size_t* size) {
  return held<Graph>(graph_slot)->CompileToBinary(buffer, size);
}

PROVABLE bool prepare() { return held<Graph>(graph_slot)->Compile(); }

PROVABLE bool set_input(uint32_t index, const void* data) {
  return tensor(index)->CopyDataToTensor(data, tensor_rows()[index].bytes);
}

PROVABLE bool run() { return held<Graph>(graph_slot)->Run(); }

PROVABLE bool get_output(uint32_t index, void* data) { return tensor(index)->CopyDataFromTensor(data); }

// The small objects that stand for the tensors and the NBG stay behind; see construct().
PROVABLE void release() {
  release_slot(graph_slot);
  release_slot(context_slot);
}

}  // namespace npuseal::vx
