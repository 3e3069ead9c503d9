// The x86-64 end of the VIPLite bridge. The simulator has no VIPLite, so its OpenVX driver runs the NBG.
#include <algorithm>
#include <memory>

#include "openvx.h"
#include "simulator.h"
#include "viplite_wire.h"

namespace openvx {
extern "C" {
Status vxQueryKernel(Reference kernel, int32_t attribute, void* value, size_t size);
Reference vxGetKernelParameterByIndex(Reference kernel, uint32_t index);
Status vxQueryParameter(Reference parameter, int32_t attribute, void* value, size_t size);
Status vxReleaseParameter(Reference* parameter);
Status vxQueryMetaFormatAttribute(Reference format, int32_t attribute, void* value, size_t size);
}
}  // namespace openvx

namespace bridge {
namespace {

using namespace openvx;

constexpr int32_t kParameters = 0x80400, kMetaFormat = 0x80505;
constexpr int32_t kRank = 0x81500, kSizes = 0x81501, kType = 0x81502, kPosition = 0x81503;
constexpr int32_t kFormat = 0x781500, kZeroPoint = 0x781501, kScale = 0x781502;

// Like the one that the NBG describes.
struct Tensor {
  Tensor(Reference context, Reference parameter) {
    Reference format = nullptr;
    uint32_t sizes[6] = {};
    TensorParameters like{0, sizes, {}, {}, {}};
    vxQueryParameter(parameter, kMetaFormat, &format, sizeof format);
    const auto ask = [&](int32_t attribute, auto& value) {
      if (vxQueryMetaFormatAttribute(format, attribute, &value, sizeof value) != kSuccess) abort();
    };
    size_t rank = 0, wide_sizes[6] = {};
    ask(kRank, rank), ask(kSizes, wide_sizes), ask(kType, like.type), ask(kFormat, like.format);
    like.rank = rank;
    std::copy_n(wide_sizes, 6, sizes);
    if (like.format == Format::kFixedPoint) ask(kPosition, like.position);
    if (like.format == Format::kAffine) ask(kScale, like.affine.scale), ask(kZeroPoint, like.affine.zero_point);
    reference = vxCreateTensor2(context, &like, sizeof like);
    bytes = like.type == kInt8 || like.type == kUint8 ? 1 : like.type == kInt16 || like.type == kFloat16 ? 2 : 4;
    for (size_t axis = 0; axis < rank; bytes *= sizes[axis++]) ends.push_back(sizes[axis]), strides.push_back(bytes);
  }

  bool copy(std::vector<char>& data, int32_t usage) const {
    const size_t starts[6] = {};
    return data.size() == bytes && vxCopyTensorPatch(reference, ends.size(), starts, ends.data(), strides.data(),
                                                     data.data(), usage, kHostMemory) == kSuccess;
  }

  Reference reference;
  size_t bytes;
  std::vector<size_t> ends, strides;
};

struct Loaded {
  ~Loaded() {
    for (Tensor& each : tensors) vxReleaseTensor(&each.reference);
    if (node) vxReleaseNode(&node);
    vxReleaseGraph(&graph), vxReleaseKernel(&kernel), vxReleaseContext(&context);
  }

  std::vector<char> nbg;
  Reference context = vxCreateContext(), graph = vxCreateGraph(context), node = nullptr;
  Reference kernel = vxImportKernelFromURL(context, "vx_vivante_pointer", nbg.data());
  std::vector<Tensor> tensors = {};  // the inputs, and then the outputs
};

Loaded* load(std::vector<char> nbg) {
  std::unique_ptr<Loaded> self(new Loaded{std::move(nbg)});
  uint32_t count = 0;
  if (vxQueryKernel(self->kernel, kParameters, &count, sizeof count) != kSuccess) return nullptr;
  self->node = vxCreateGenericNode(self->graph, self->kernel);
  for (uint32_t index = 0; index < count; ++index) {
    Reference parameter = vxGetKernelParameterByIndex(self->kernel, index);
    const Tensor& made = self->tensors.emplace_back(self->context, parameter);
    vxReleaseParameter(&parameter);
    if (vxSetParameterByIndex(self->node, index, made.reference) != kSuccess) return nullptr;
  }
  return vxVerifyGraph(self->graph) == kSuccess ? self.release() : nullptr;
}

void run(Wire& wire) {
  const Loaded& self = *wire.receive<Loaded*>();
  const size_t inputs = wire.receive<size_t>();
  std::vector<std::vector<char>> buffers(inputs + wire.receive<size_t>());
  for (auto& each : buffers) each = wire.receive_vector<char>();
  bool is_done = buffers.size() == self.tensors.size();
  for (size_t i = 0; is_done && i < inputs; ++i) is_done = self.tensors[i].copy(buffers[i], kWrite);
  is_done = is_done && vxProcessGraph(self.graph) == kSuccess;
  for (size_t i = inputs; is_done && i < buffers.size(); ++i) is_done = self.tensors[i].copy(buffers[i], kRead);
  wire.send(is_done);
  for (size_t i = inputs; is_done && i < buffers.size(); ++i) wire.send(buffers[i]);
}

}  // namespace
}  // namespace bridge

int main() {
  using namespace bridge;
  watch_simulator();
  for (Wire wire{fdopen(kRequests, "r"), fdopen(kReplies, "w")};;) {
    switch (wire.receive<Errand>()) {
      case Errand::kLoad: wire.send(load(simulated_nbg(wire.receive_vector<char>()))); break;
      case Errand::kRun: run(wire); break;
      case Errand::kUnload: delete wire.receive<Loaded*>(); wire.send(nullptr); break;
    }
  }
}
