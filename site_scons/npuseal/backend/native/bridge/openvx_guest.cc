// The AArch64 libOpenVX of the virtual device, and the interface library that runtime=openvx links against.
// It never enters a bundle.
#include <malloc.h>

#include <mutex>

#include "openvx_wire.h"
#include "peer.h"

namespace openvx {
namespace {

using bridge::Function, bridge::wire;

std::recursive_mutex wire_mutex;

template <typename Result, typename... T>
Result call(Function function, const T&... arguments) {
  const std::lock_guard turn(wire_mutex);
  if (bridge::server == 0) bridge::start_server("/simulator/bin/openvx_server");
  wire.send(function, arguments...);
  return wire.receive<Result>();
}

template <typename T>
std::vector<T> array(const T* first, size_t count) {
  return {first, first + count};
}

Status release(Function function, Reference* reference) {
  const Status status = call<Status>(function, *reference);
  if (status == kSuccess) *reference = nullptr;
  return status;
}

}  // namespace

Reference vxCreateContext() { return call<Reference>(Function::kCreateContext); }

Reference vxCreateGraph(Reference context) { return call<Reference>(Function::kCreateGraph, context); }

Reference vxCreateTensor2(Reference context, const TensorParameters* parameters, size_t size) {
  const auto sizes = array(parameters->sizes, parameters->rank);
  return call<Reference>(Function::kCreateTensor, context, *parameters, sizes, size);
}

// The vendor's function takes no length. npuseal's programs pass the start of a malloc block.
Reference vxImportKernelFromURL(Reference context, const char* kind, const char* url) {
  if (strcmp(kind, "vx_vivante_pointer") != 0) bridge::stop("only the import of an NBG in memory is bridged", 1);
  const auto nbg = array(url, malloc_usable_size(const_cast<char*>(url)));
  return call<Reference>(Function::kImportKernel, context, array(kind, strlen(kind) + 1), nbg);
}

Reference vxCreateGenericNode(Reference graph, Reference kernel) {
  return call<Reference>(Function::kCreateNode, graph, kernel);
}

Status vxGetStatus(Reference reference) { return call<Status>(Function::kGetStatus, reference); }

Status vxSetParameterByIndex(Reference node, uint32_t index, Reference tensor) {
  return call<Status>(Function::kSetParameter, node, index, tensor);
}

Status vxVerifyGraph(Reference graph) { return call<Status>(Function::kVerifyGraph, graph); }

Status vxProcessGraph(Reference graph) { return call<Status>(Function::kProcessGraph, graph); }

Status vxCopyTensorPatch(Reference tensor, size_t rank, const size_t* start, const size_t* end, const size_t* strides,
                         void* data, int32_t usage, int32_t memory) {
  const size_t bytes = (end[rank - 1] - start[rank - 1]) * strides[rank - 1];
  const auto written = array(static_cast<char*>(data), usage == kWrite ? bytes : 0);
  const std::lock_guard turn(wire_mutex);
  const Status status = call<Status>(Function::kCopyPatch, tensor, array(start, rank), array(end, rank),
                                     array(strides, rank), usage, memory, bytes, written);
  wire.receive_bytes(data, usage == kRead ? bytes : 0);
  return status;
}

Status vxReleaseTensor(Reference* tensor) { return release(Function::kReleaseTensor, tensor); }
Status vxReleaseNode(Reference* node) { return release(Function::kReleaseNode, node); }
Status vxReleaseKernel(Reference* kernel) { return release(Function::kReleaseKernel, kernel); }
Status vxReleaseGraph(Reference* graph) { return release(Function::kReleaseGraph, graph); }
Status vxReleaseContext(Reference* context) { return release(Function::kReleaseContext, context); }

}  // namespace openvx
