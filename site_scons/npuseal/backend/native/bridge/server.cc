// The x86-64 end of the bridge: makes each call on the vendor's real library.
#include <dlfcn.h>
#include <unistd.h>

#include <map>

#include "guarded.h"
#include "server_kernels.h"
#include "simulator.h"
#include "tim/vx/context.h"
#include "tim/vx/ops/nbg.h"
#include "tim/vx/tensor.h"
#include "wire.h"

namespace bridge {

namespace {

// Serves one graph.
class Server {
 public:
  explicit Server(Wire wire) : wire_(wire) {}

  void serve(Call call) {
    switch (call) {
      case Call::kCreateGraph: return create_graph();
      case Call::kCreateTensor: return create_tensor();
      case Call::kCreateKernel: return create_kernel();
      case Call::kCreateNbg: return create_nbg();
      case Call::kBindInput: return bind(&Operation::BindInput);
      case Call::kBindOutput: return bind(&Operation::BindOutput);
      case Call::kCompile: return wire_.send(graph_->Compile());
      case Call::kCompileToBinary: return compile_to_binary();
      case Call::kRun: return wire_.send(graph_->Run());
      case Call::kCopyToTensor: return copy_to_tensor();
      case Call::kCopyFromTensor: return copy_from_tensor();
      default: abort();
    }
  }

 private:
  void create_graph() {
    operations_.clear();
    tensors_.clear();
    if (!context_) context_ = Context::Create();
    graph_ = context_ ? context_->CreateGraph() : nullptr;
    wire_.send(graph_ != nullptr);
  }

  void create_tensor() {
    TensorSpec spec;
    spec.datatype_ = wire_.receive<DataType>();
    spec.shape_ = wire_.receive_vector<uint32_t>();
    spec.attr_ = wire_.receive<TensorAttribute>();
    const auto type = wire_.receive<QuantType>();
    spec.quantization_ = Quantization(type, wire_.receive<int8_t>());
    spec.quantization_.ChannelDim() = wire_.receive<int32_t>();
    spec.quantization_.Scales() = wire_.receive_vector<float>();
    spec.quantization_.ZeroPoints() = wire_.receive_vector<int32_t>();
    const size_t bytes = spec.GetByteSize();
    // The vendor's library may read a constant again as late as the compile.
    std::vector<char>& data = kept_.emplace_back(wire_.receive<bool>() ? bytes : 0);
    wire_.send(static_cast<uint32_t>(tensors_.size()), bytes);
    wire_.receive_bytes(data.data(), data.size());
    tensors_.push_back(graph_->CreateTensor(spec, data.empty() ? nullptr : data.data()));
    wire_.send(tensors_.back() != nullptr);
  }

  void create_kernel() {
    const auto kernel = wire_.receive<uint32_t>();
    const auto words = wire_.receive_vector<uint32_t>();
    keep(construct(*graph_, kernel, npuseal::Words(words.data())));
  }

  void create_nbg() {
    const auto inputs = wire_.receive<size_t>();
    const auto outputs = wire_.receive<size_t>();
    const char* nbg = kept_.emplace_back(simulated_nbg(wire_.receive_vector<char>())).data();
    keep(graph_->CreateOperation<ops::NBG>(nbg, inputs, outputs));
  }

  void keep(std::shared_ptr<Operation> operation) {
    wire_.send(static_cast<uint32_t>(operations_.size()));
    operations_.push_back(operation);
  }

  void bind(Operation& (Operation::*method)(const std::shared_ptr<Tensor>&)) {
    Operation& operation = *operations_.at(wire_.receive<uint32_t>());
    (operation.*method)(tensors_.at(wire_.receive<uint32_t>()));
  }

  void compile_to_binary() {
    const bool has_buffer = wire_.receive<bool>();
    size_t size = wire_.receive<size_t>();
    const bool done = fill(has_buffer ? size : 0, [&](char* buffer) {
      return graph_->CompileToBinary(has_buffer ? buffer : nullptr, &size);
    });
    wire_.send(size, done);
  }

  void copy_to_tensor() {
    Tensor& tensor = *tensors_.at(wire_.receive<uint32_t>());
    const auto size = wire_.receive<uint32_t>();
    std::vector<char> data(tensor.GetSpec().GetByteSize());
    wire_.receive_bytes(data.data(), data.size());
    wire_.send(tensor.CopyDataToTensor(data.data(), size));
  }

  void copy_from_tensor() {
    Tensor& tensor = *tensors_.at(wire_.receive<uint32_t>());
    wire_.send(fill(tensor.GetSpec().GetByteSize(), [&](char* data) { return tensor.CopyDataFromTensor(data); }));
  }

  // The program's own canaries cannot see an overrun on this side of the pipe.
  template <typename Writer>
  bool fill(size_t size, Writer write) {
    npuseal::Guarded buffer(size);
    const bool done = buffer && write(buffer.data());
    if (!buffer || !buffer.intact()) {
      fputs("virtual device: out of memory, or the simulator wrote outside a buffer\n", stderr);
      _exit(1);
    }
    wire_.send_bytes(buffer.data(), size);
    return done;
  }

  Wire wire_;
  std::vector<std::vector<char>> kept_;
  std::shared_ptr<Context> context_;
  std::shared_ptr<Graph> graph_;
  std::vector<std::shared_ptr<Tensor>> tensors_;
  std::vector<std::shared_ptr<Operation>> operations_;
};

template <typename Function>
Function* of_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

const void* library_of(const void* code) {
  Dl_info found{};
  dladdr(code, &found);
  return found.dli_fbase;
}

}  // namespace
}  // namespace bridge

// The driver learns each layer's step from the name of the tensor that it writes. If one has no name, its trace of the
// whole graph is left empty, and no layer can be matched to a node. TIM-VX does not name the view into which it copies
// a Concat's input that has memory of its own already. So this stands before the driver's function, and names that.
extern "C" __attribute__((visibility("default"))) void* vxTensorCopyNode(void* graph, void* source, void* target) {
  using bridge::of_driver;
  constexpr int32_t kName = 0x80002;  // VX_REFERENCE_NAME
  const auto copy = of_driver<decltype(vxTensorCopyNode)>("vxTensorCopyNode");
  const auto query = of_driver<int32_t(void*, int32_t, void*, size_t)>("vxQueryReference");
  const auto set_name = of_driver<int32_t(void*, const char*)>("vxSetReferenceName");
  // The driver's own copies are traced in another way, and stay as they are.
  const bool is_drivers = bridge::library_of(__builtin_return_address(0)) == bridge::library_of((void*)copy);
  const char* name = nullptr;
  if (!is_drivers && query(target, kName, &name, sizeof name) == 0 && !(name && *name)) {
    set_name(target, "uid_1000000_out_0");  // no step has this number
  }
  return copy(graph, source, target);
}

int main() {
  using namespace bridge;
  watch_simulator();
  Wire wire{fdopen(kRequests, "r"), fdopen(kReplies, "w")};
  std::map<uint32_t, Server> servers;
  for (uint32_t graph = 0;;) {
    const auto call = wire.receive<Call>();
    if (call == Call::kSelectGraph) {
      graph = wire.receive<uint32_t>();
    } else if (call == Call::kReleaseGraph) {
      wire.send(servers.erase(graph) == 1);
    } else {
      servers.try_emplace(graph, wire).first->second.serve(call);
    }
  }
}
