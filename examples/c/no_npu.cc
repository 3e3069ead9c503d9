// For an image with no NPU libraries: build this with -shared -fPIC as its libtim-vx.so, libOpenVX or VIPLite,
// so that a graph's library loads there. It gives no context, so `cpu` works, `hybrid` falls back and `strict` fails.
#include <cstdlib>
#include <memory>

extern "C" {
void* vxCreateContext() { return nullptr; }
int vip_get_version() { return 0; }
int vip_init() { return -1; }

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
NEVER_CALLED(vip_destroy)
NEVER_CALLED(vip_create_network)
NEVER_CALLED(vip_prepare_network)
NEVER_CALLED(vip_set_input)
NEVER_CALLED(vip_set_output)
NEVER_CALLED(vip_run_network)
NEVER_CALLED(vip_finish_network)
NEVER_CALLED(vip_destroy_network)
NEVER_CALLED(vip_create_buffer)
NEVER_CALLED(vip_map_buffer)
NEVER_CALLED(vip_flush_buffer)
NEVER_CALLED(vip_destroy_buffer)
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
