// The part of the driver's OpenVX interface that runs an NBG. It is declared here so that no vendor's header is
// needed: some of those rename vxCopyTensorPatch to a function with other arguments.
#pragma once

#include <cstddef>
#include <cstdint>

namespace openvx {

using Reference = struct Object*;  // a context, graph, kernel, node or tensor
using Status = int32_t;

constexpr Status kSuccess = 0;
constexpr int32_t kRead = 0x11001, kWrite = 0x11002, kHostMemory = 0xe001;

enum Type : int32_t { kInt8 = 2, kUint8 = 3, kInt16 = 4, kInt32 = 6, kFloat32 = 10, kFloat16 = 15 };
enum class Format : int32_t { kPlain, kFixedPoint, kAffine };

struct TensorParameters {
  uint32_t rank;
  const uint32_t* sizes;  // innermost first
  Type type;
  Format format;
  union {
    unsigned char room[32];  // the largest form, per channel, is one that an NBG's ends never have
    int8_t position;
    struct {
      float scale;
      int32_t zero_point;
    } affine;
  };
};
static_assert(sizeof(TensorParameters) == 56);

#pragma GCC visibility push(default)
extern "C" {

Reference vxCreateContext();
Reference vxCreateGraph(Reference context);
Reference vxCreateTensor2(Reference context, const TensorParameters* parameters, size_t size);
Reference vxImportKernelFromURL(Reference context, const char* kind, const char* url);
Reference vxCreateGenericNode(Reference graph, Reference kernel);
Status vxGetStatus(Reference reference);

Status vxSetParameterByIndex(Reference node, uint32_t index, Reference tensor);
Status vxVerifyGraph(Reference graph);
Status vxProcessGraph(Reference graph);
Status vxCopyTensorPatch(Reference tensor, size_t rank, const size_t* start, const size_t* end, const size_t* strides,
                         void* data, int32_t usage, int32_t memory);

Status vxReleaseTensor(Reference* tensor);
Status vxReleaseNode(Reference* node);
Status vxReleaseKernel(Reference* kernel);
Status vxReleaseGraph(Reference* graph);
Status vxReleaseContext(Reference* context);

}  // extern "C"
#pragma GCC visibility pop

}  // namespace openvx
