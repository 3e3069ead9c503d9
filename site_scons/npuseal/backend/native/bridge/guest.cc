// The AArch64 libtim-vx.so of the virtual device. It has the vendor's soname and symbols, so it is also the
// interface library that programs link against when there is no device SDK. It never enters a bundle.
//
// Its classes have the vendor's names but not its members, and do not derive from the vendor's. Their vtables are
// generated, so that one source serves every release of TIM-VX.
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>

#include "guest_vtables.h"
#include "peer.h"
#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/tensor.h"

namespace bridge {
namespace {

using namespace tim::vx;

std::mutex wire_mutex;
std::atomic<uint32_t> graphs_made;

// Starts a request about a graph. Other threads wait until the result is dropped.
[[nodiscard]] std::unique_lock<std::mutex> take_turn(uint32_t graph) {
  std::unique_lock turn(wire_mutex);
  if (server == 0) start_server("/simulator/bin/server");
  wire.send(Call::kSelectGraph, graph);
  return turn;
}

template <typename... T>
bool ask(uint32_t graph, Call call, const T&... arguments) {
  const auto turn = take_turn(graph);
  wire.send(call, arguments...);
  return wire.receive<bool>();
}

// The inverse of npuseal::Words.
struct Arguments {
  std::vector<uint32_t> words;

  template <typename T>
  void add(T value) {
    words.push_back(static_cast<uint32_t>(value));
  }
  void add(float value) { std::memcpy(&words.emplace_back(), &value, sizeof value); }
  template <typename T, size_t N>
  void add(const std::array<T, N>& values) {
    for (T value : values) add(value);
  }
  template <typename T>
  void add(const std::vector<T>& values) {
    add(values.size());
    for (T value : values) add(value);
  }
};

template <typename... T>
uint32_t create_kernel(uint32_t graph, uint32_t kernel, const T&... values) {
  Arguments arguments;
  (arguments.add(values), ...);
  const auto turn = take_turn(graph);
  wire.send(Call::kCreateKernel, kernel, arguments.words);
  return wire.receive<uint32_t>();
}

template <typename Interface, typename Implementation>
std::shared_ptr<Interface> seen_as(const std::shared_ptr<Implementation>& object) {
  return std::reinterpret_pointer_cast<Interface>(object);
}

}  // namespace

extern "C" void npuseal_not_bridged() {
  stop("this virtual method is not bridged; was the program built for another release of TIM-VX?", 1);
}

}  // namespace bridge

#pragma GCC visibility push(default)
namespace tim::vx {

using bridge::ask, bridge::Call, bridge::seen_as, bridge::take_turn, bridge::wire;

int TranslateQuantType(QuantType type) { return type == QuantType::DYNAMIC_FIXED_POINT; }

struct TensorImpl {
  const void* vtable = Tensor_slots;
  uint32_t graph, id;
  size_t bytes;

  bool CopyDataToTensor(const void* data, uint32_t size);
  bool CopyDataFromTensor(void* data);
};

bool TensorImpl::CopyDataToTensor(const void* data, uint32_t size) {
  const auto turn = take_turn(graph);
  wire.send(Call::kCopyToTensor, id, size);
  wire.send_bytes(data, bytes);
  return wire.receive<bool>();
}

bool TensorImpl::CopyDataFromTensor(void* data) {
  const auto turn = take_turn(graph);
  wire.send(Call::kCopyFromTensor, id);
  wire.receive_bytes(data, bytes);
  return wire.receive<bool>();
}

struct GraphImpl {
  const void* vtable = Graph_slots;
  std::vector<std::shared_ptr<Operation>> operations;  // where Graph::CreateOperation, which is inline, puts them
  const uint32_t id = bridge::graphs_made++;

  ~GraphImpl() { ask(id, Call::kReleaseGraph); }
  std::shared_ptr<Tensor> CreateTensor(const TensorSpec& spec, const void* data);
  bool CompileToBinary(void* buffer, size_t* size);
  bool Compile();
  bool Run();
};
static_assert(offsetof(GraphImpl, id) == sizeof(Graph));

static uint32_t id_of(Graph* graph) { return reinterpret_cast<GraphImpl*>(graph)->id; }

std::shared_ptr<Tensor> GraphImpl::CreateTensor(const TensorSpec& spec, const void* data) {
  const Quantization& quantization = spec.quantization_;
  // A stored runner may have the number that 1.2.6 gave to fixed point, which is one higher than the simulator's.
  const QuantType type = std::min(quantization.Type(), QuantType::DYNAMIC_FIXED_POINT);
  const auto turn = take_turn(id);
  wire.send(Call::kCreateTensor, spec.datatype_, spec.shape_, spec.attr_, type, quantization.Fl(),
            quantization.ChannelDim(), quantization.Scales(), quantization.ZeroPoints(), data != nullptr);
  auto tensor = std::make_shared<TensorImpl>();
  tensor->graph = id;
  tensor->id = wire.receive<uint32_t>();
  tensor->bytes = wire.receive<size_t>();
  if (data) wire.send_bytes(data, tensor->bytes);
  return wire.receive<bool>() ? seen_as<Tensor>(tensor) : nullptr;
}

bool GraphImpl::CompileToBinary(void* buffer, size_t* size) {
  const auto turn = take_turn(id);
  wire.send(Call::kCompileToBinary, buffer != nullptr, *size);
  if (buffer) wire.receive_bytes(buffer, *size);
  *size = wire.receive<size_t>();
  return wire.receive<bool>();
}

bool GraphImpl::Compile() { return ask(id, Call::kCompile); }

bool GraphImpl::Run() { return ask(id, Call::kRun); }

struct ContextImpl {
  const void* vtable = Context_slots;

  std::shared_ptr<Graph> CreateGraph();
};

std::shared_ptr<Graph> ContextImpl::CreateGraph() {
  auto graph = std::make_shared<GraphImpl>();
  return ask(graph->id, Call::kCreateGraph) ? seen_as<Graph>(graph) : nullptr;
}

__attribute__((visibility("default"))) std::shared_ptr<Context> Context::Create() {
  return seen_as<Context>(std::make_shared<ContextImpl>());
}

// A program allocates the vendor's larger object, and touches it only through these functions.
class Operation {
 public:
  explicit Operation(uint32_t id) : id_(id) {}
  virtual ~Operation() = default;
  Operation& BindInput(const std::shared_ptr<Tensor>& tensor);
  Operation& BindOutput(const std::shared_ptr<Tensor>& tensor);

 private:
  uint32_t id_;
};

static void bind(Call call, uint32_t operation, Tensor* tensor) {
  const auto* remote = reinterpret_cast<TensorImpl*>(tensor);
  const auto turn = take_turn(remote->graph);
  wire.send(call, operation, remote->id);
}

Operation& Operation::BindInput(const std::shared_ptr<Tensor>& tensor) {
  bind(Call::kBindInput, id_, tensor.get());
  return *this;
}

Operation& Operation::BindOutput(const std::shared_ptr<Tensor>& tensor) {
  bind(Call::kBindOutput, id_, tensor.get());
  return *this;
}

namespace ops {

struct NBG : Operation {
  NBG(Graph*, const char* nbg, size_t inputs, size_t outputs);
};

// The vendor's constructor takes no length. npuseal's programs pass the start of a malloc block.
NBG::NBG(Graph* graph, const char* nbg, size_t inputs, size_t outputs)
    : Operation([&] {
        const size_t size = malloc_usable_size(const_cast<char*>(nbg));
        const auto turn = take_turn(id_of(graph));
        wire.send(Call::kCreateNbg, inputs, outputs, size);
        wire.send_bytes(nbg, size);
        return wire.receive<uint32_t>();
      }()) {}

#include "guest_kernels.h"

}  // namespace ops
}  // namespace tim::vx
#pragma GCC visibility pop
