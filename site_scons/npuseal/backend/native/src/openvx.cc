// The running half of vx.h, on the driver's plain C interface. It takes the place of vx.cc under runtime=openvx.
#include "openvx.h"

#include <iterator>
#include <new>

#include "galcore.h"
#include "vx.h"
#include "words.h"

namespace npuseal::vx {
namespace {

using namespace openvx;

struct Instance {
  Reference context, graph, kernel, node;
  bool is_bound;  // the node has every tensor
};

Instance instances[kInstances];

Reference& tensor(uint32_t instance, uint32_t index) {
  return *std::launder(reinterpret_cast<Reference*>(&tensor_slots[instance * table().tensor_count + index]));
}

// A call that fails may give null, or an object that only stands for the error and must not be released.
Reference checked(Reference made) { return made && vxGetStatus(made) == kSuccess ? made : nullptr; }

Reference new_tensor(Reference context, const TensorRow& row) {
  static constexpr Type kTypes[] = {kUint8, kInt8, kInt16, kInt32, kFloat16, kFloat32};
  TensorParameters parameters{row.rank, row.shape, kTypes[row.type], Format::kPlain, {}};
  if (row.quantisation == kFixedPoint) {
    parameters.format = Format::kFixedPoint;
    parameters.position = static_cast<int8_t>(row.position);
  } else if (row.quantisation == kAffine) {
    parameters.format = Format::kAffine;
    parameters.affine = {Words(table_words() + row.first_scale).take<float>(), static_cast<int32_t>(row.zero_point)};
  }
  return checked(vxCreateTensor2(context, &parameters, sizeof parameters));
}

bool copy(uint32_t instance, uint32_t index, void* data, int32_t usage) {
  const TensorRow& row = tensor_rows()[index];
  constexpr size_t kAxes = std::size(TensorRow{}.shape);
  size_t start[kAxes] = {}, end[kAxes] = {}, strides[kAxes] = {};
  size_t stride = row.bytes;
  for (uint32_t axis = row.rank; axis-- > 0;) {
    end[axis] = row.shape[axis];
    strides[axis] = stride /= row.shape[axis];
  }
  const Reference reference = tensor(instance, index);
  return vxCopyTensorPatch(reference, row.rank, start, end, strides, data, usage, kHostMemory) == kSuccess;
}

}  // namespace

bool create_graph(uint32_t instance) {
  Instance& self = instances[instance];
  bool is_made = (self.context = checked(vxCreateContext())) && (self.graph = checked(vxCreateGraph(self.context)));
  for (uint32_t index = 0; is_made && index < table().tensor_count; ++index) {
    is_made = (tensor(instance, index) = new_tensor(self.context, tensor_rows()[index]));
  }
  return is_made;
}

// Policy sees the constant kind: any other would make the driver take `nbg` for a path.
void add_nbg(uint32_t instance, const char* nbg) {
  Instance& self = instances[instance];
  self.is_bound = (self.kernel = checked(vxImportKernelFromURL(self.context, "vx_vivante_pointer", nbg))) &&
                  (self.node = checked(vxCreateGenericNode(self.graph, self.kernel)));
  for (uint32_t index = 0; self.is_bound && index < table().tensor_count; ++index) {
    self.is_bound = vxSetParameterByIndex(self.node, index, tensor(instance, index)) == kSuccess;
  }
}

bool prepare(uint32_t instance) {
  return instances[instance].is_bound && vxVerifyGraph(instances[instance].graph) == kSuccess;
}

bool set_input(uint32_t instance, uint32_t index, const void* data) {
  return copy(instance, index, const_cast<void*>(data), kWrite);
}

bool run(uint32_t instance) { return vxProcessGraph(instances[instance].graph) == kSuccess; }

bool get_output(uint32_t instance, uint32_t index, void* data) { return copy(instance, index, data, kRead); }

void release(uint32_t instance) {
  Instance& self = instances[instance];
  for (uint32_t index = 0; index < table().tensor_count; ++index) {
    if (tensor(instance, index)) vxReleaseTensor(&tensor(instance, index));
    tensor(instance, index) = nullptr;
  }
  if (self.node) vxReleaseNode(&self.node);
  if (self.graph) vxReleaseGraph(&self.graph);
  if (self.kernel) vxReleaseKernel(&self.kernel);
  if (self.context) vxReleaseContext(&self.context);
  self = {};
}

}  // namespace npuseal::vx
