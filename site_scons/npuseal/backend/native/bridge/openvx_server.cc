// The x86-64 end of the OpenVX bridge: makes each call on the vendor's real driver.
#include <unistd.h>

#include <map>
#include <tuple>

#include "guarded.h"
#include "openvx_wire.h"
#include "simulator.h"

namespace bridge {

namespace {

using namespace openvx;

class Server {
 public:
  void serve_one() {
    switch (wire_.receive<Function>()) {
      case Function::kCreateContext: return pass_on(vxCreateContext);
      case Function::kCreateGraph: return pass_on(vxCreateGraph);
      case Function::kCreateTensor: return create_tensor();
      case Function::kImportKernel: return import_kernel();
      case Function::kCreateNode: return pass_on(vxCreateGenericNode);
      case Function::kGetStatus: return pass_on(vxGetStatus);
      case Function::kSetParameter: return pass_on(vxSetParameterByIndex);
      case Function::kVerifyGraph: return pass_on(vxVerifyGraph);
      case Function::kProcessGraph: return pass_on(vxProcessGraph);
      case Function::kCopyPatch: return copy_patch();
      case Function::kReleaseTensor: return release(vxReleaseTensor);
      case Function::kReleaseNode: return release(vxReleaseNode);
      case Function::kReleaseKernel: return release(vxReleaseKernel);
      case Function::kReleaseGraph: return release(vxReleaseGraph);
      case Function::kReleaseContext: return release(vxReleaseContext);
    }
    abort();
  }

 private:
  template <typename Result, typename... T>
  void pass_on(Result (*function)(T...)) {
    wire_.send(std::apply(function, std::tuple<T...>{wire_.receive<T>()...}));  // braces keep the order
  }

  void create_tensor() {
    const auto context = wire_.receive<Reference>();
    auto parameters = wire_.receive<TensorParameters>();
    const auto sizes = wire_.receive_vector<uint32_t>();
    parameters.sizes = sizes.data();
    wire_.send(vxCreateTensor2(context, &parameters, wire_.receive<size_t>()));
  }

  void import_kernel() {
    const auto context = wire_.receive<Reference>();
    const auto kind = wire_.receive_vector<char>();
    auto nbg = simulated_nbg(wire_.receive_vector<char>());
    const Reference kernel = vxImportKernelFromURL(context, kind.data(), nbg.data());
    nbgs_[kernel] = std::move(nbg);
    wire_.send(kernel);
  }

  void copy_patch() {
    const auto tensor = wire_.receive<Reference>();
    const auto start = wire_.receive_vector<size_t>(), end = wire_.receive_vector<size_t>();
    const auto strides = wire_.receive_vector<size_t>();
    const auto usage = wire_.receive<int32_t>(), memory = wire_.receive<int32_t>();
    const auto bytes = wire_.receive<size_t>();
    // The program's own canaries cannot see an overrun on this side of the pipe.
    npuseal::Guarded buffer(bytes);
    if (!buffer) stop("out of memory");
    wire_.receive_bytes(buffer.data(), wire_.receive<size_t>());
    const Status status =
        vxCopyTensorPatch(tensor, start.size(), start.data(), end.data(), strides.data(), buffer.data(), usage, memory);
    if (!buffer.intact()) stop("the simulator wrote outside a buffer");
    wire_.send(status);
    wire_.send_bytes(buffer.data(), usage == kRead ? bytes : 0);
  }

  void release(Status (*function)(Reference*)) {
    const auto reference = wire_.receive<Reference>();
    Reference cleared = reference;
    wire_.send(function(&cleared));
    nbgs_.erase(reference);
  }

  [[noreturn]] static void stop(const char* reason) {
    fprintf(stderr, "virtual device: %s\n", reason);
    _exit(1);
  }

  Wire wire_{fdopen(kRequests, "r"), fdopen(kReplies, "w")};
  std::map<Reference, std::vector<char>> nbgs_;  // by kernel, as the driver may read one again
};

}  // namespace
}  // namespace bridge

int main() {
  bridge::watch_simulator();
  for (bridge::Server server;;) server.serve_one();
}
