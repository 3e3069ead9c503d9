// For an image with no NPU libraries: build this as its libtim-vx.so, or under runtime=openvx as its libOpenVX,
// so that a graph's library loads there. It gives no context, so `cpu` works, `hybrid` falls back and `strict` fails.
#include <cstdlib>
#include <memory>

extern "C" {
void* vxCreateContext() { return nullptr; }

// The loader wants the rest. With no context, nothing calls them.
#define NEVER_CALLED(name) void name() { abort(); }
NEVER_CALLED(vxCreateGraph)
NEVER_CALLED(vxCreateTensor2)
NEVER_CALLED(vxImportKernelFromURL)
NEVER_CALLED(vxCreateGenericNode)
NEVER_CALLED(vxGetStatus)
NEVER_CALLED(vxSetParameterByIndex)
NEVER_CALLED(vxVerifyGraph)
NEVER_CALLED(vxProcessGraph)
NEVER_CALLED(vxCopyTensorPatch)
NEVER_CALLED(vxReleaseTensor)
NEVER_CALLED(vxReleaseNode)
NEVER_CALLED(vxReleaseKernel)
NEVER_CALLED(vxReleaseGraph)
NEVER_CALLED(vxReleaseContext)
}

namespace tim::vx {

class Graph;
class Tensor;

enum class QuantType;
int TranslateQuantType(QuantType) { abort(); }

struct Context {
  static std::shared_ptr<Context> Create();
};
std::shared_ptr<Context> Context::Create() { return nullptr; }

struct Operation {
  void BindInput(const std::shared_ptr<Tensor>&);
  void BindOutput(const std::shared_ptr<Tensor>&);
};
void Operation::BindInput(const std::shared_ptr<Tensor>&) { abort(); }
void Operation::BindOutput(const std::shared_ptr<Tensor>&) { abort(); }

namespace ops {
struct NBG {
  NBG(Graph*, const char*, size_t, size_t);
};
NBG::NBG(Graph*, const char*, size_t, size_t) { abort(); }
}  // namespace ops

}  // namespace tim::vx
