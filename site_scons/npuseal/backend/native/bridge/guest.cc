// The AArch64 libtim-vx.so of the virtual device. It has the vendor's soname and symbols, so it is also the
// interface library that programs link against when there is no device SDK. It never enters a bundle.
#include <malloc.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>

#include "peer.h"
#include "tim/vx/context.h"
#include "tim/vx/graph.h"
#include "tim/vx/tensor.h"

#define NOT_BRIDGED(...) \
  __VA_ARGS__ override { bridge::stop(#__VA_ARGS__ " is not bridged", 1); }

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

struct RemoteTensor final : Tensor {
  uint32_t graph, id;
  size_t bytes;

  bool CopyDataToTensor(const void* data, uint32_t size) override {
    const auto turn = take_turn(graph);
    wire.send(Call::kCopyToTensor, id, size);
    wire.send_bytes(data, bytes);
    return wire.receive<bool>();
  }
  bool CopyDataFromTensor(void* data) override {
    const auto turn = take_turn(graph);
    wire.send(Call::kCopyFromTensor, id);
    wire.receive_bytes(data, bytes);
    return wire.receive<bool>();
  }

  NOT_BRIDGED(const ShapeType& GetShape())
  NOT_BRIDGED(DataType GetDataType())
  NOT_BRIDGED(const Quantization& GetQuantization())
  NOT_BRIDGED(TensorSpec& GetSpec())
  NOT_BRIDGED(uint32_t GetId())
  NOT_BRIDGED(bool SwapHandle(void*, bool, void**))
  NOT_BRIDGED(bool SwapHandle(std::shared_ptr<Tensor>))
  NOT_BRIDGED(bool SwapHandleWithCache(std::shared_ptr<Tensor>))
  NOT_BRIDGED(bool FlushCacheForHandle())
  NOT_BRIDGED(bool InvalidateCacheForHandle())
  NOT_BRIDGED(void* map(bool))
  NOT_BRIDGED(void unmap())
  NOT_BRIDGED(bool IsPlaceHolder())
  NOT_BRIDGED(bool IsConstTensor())
  NOT_BRIDGED(bool IsScalar())
  NOT_BRIDGED(bool SaveTensorToTextByFp32(std::string))
  NOT_BRIDGED(void SetScalar(int8_t))
  NOT_BRIDGED(void* ConvertTensorToData(uint8_t*))
  NOT_BRIDGED(float* ConvertTensorToFloat32Data())
};

struct RemoteGraph final : Graph {
  using TensorPtr = std::shared_ptr<Tensor>;
  using OperationPtr = std::shared_ptr<Operation>;

  const uint32_t id = graphs_made++;

  ~RemoteGraph() override { ask(id, Call::kReleaseGraph); }

  TensorPtr CreateTensor(const TensorSpec& spec, const void* data) override {
    const Quantization& quantization = spec.quantization_;
    const auto turn = take_turn(id);
    wire.send(Call::kCreateTensor, spec.datatype_, spec.shape_, spec.attr_, quantization.Type(), quantization.Fl(),
              quantization.ChannelDim(), quantization.Scales(), quantization.ZeroPoints(), data != nullptr);
    auto tensor = std::make_shared<RemoteTensor>();
    tensor->graph = id;
    tensor->id = wire.receive<uint32_t>();
    tensor->bytes = wire.receive<size_t>();
    if (data) wire.send_bytes(data, tensor->bytes);
    return wire.receive<bool>() ? tensor : nullptr;
  }
  bool CompileToBinary(void* buffer, size_t* size) override {
    const auto turn = take_turn(id);
    wire.send(Call::kCompileToBinary, buffer != nullptr, *size);
    if (buffer) wire.receive_bytes(buffer, *size);
    *size = wire.receive<size_t>();
    return wire.receive<bool>();
  }
  bool Compile() override { return ask(id, Call::kCompile); }
  bool Run() override { return ask(id, Call::kRun); }

  NOT_BRIDGED(void SetCompileOption(const CompileOption&))
  NOT_BRIDGED(TensorPtr CreateTensor(const TensorSpec&, const DmaBufferDesc&))
  NOT_BRIDGED(TensorPtr CreateIOTensor(const TensorSpec&, void*))
  NOT_BRIDGED(TensorPtr CreateTensorPlaceHolder())
  NOT_BRIDGED(const std::vector<TensorPtr> InputsTensor() const)
  NOT_BRIDGED(const std::vector<TensorPtr> OutputsTensor() const)
  NOT_BRIDGED(void UpdateTensorConsumersMap(const TensorPtr&, const Operation*))
  NOT_BRIDGED(void RenewTensorConsumersMap(const TensorPtr&, const TensorPtr&, const Operation*))
  NOT_BRIDGED(void UpdateTensorProducerMap(const TensorPtr&, const Operation*))
  NOT_BRIDGED(const std::vector<OperationPtr> GetConsumersOp(TensorPtr) const)
  NOT_BRIDGED(OperationPtr GetProducerOp(TensorPtr))
  NOT_BRIDGED(void PrintGraph() const)
  NOT_BRIDGED(std::vector<OperationPtr>& OpVector())
  NOT_BRIDGED(std::map<TensorPtr, std::vector<OperationPtr>>& TensorConsumer())
  NOT_BRIDGED(std::map<TensorPtr, OperationPtr>& TensorProducer())
};

struct RemoteContext final : Context {
  std::shared_ptr<Graph> CreateGraph() override {
    auto graph = std::make_shared<RemoteGraph>();
    return ask(graph->id, Call::kCreateGraph) ? graph : nullptr;
  }

  NOT_BRIDGED(std::shared_ptr<Graph> CreateGraph(const CompileOption&))
  NOT_BRIDGED(bool isClOnly())
  NOT_BRIDGED(bool hasSP())
};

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

uint32_t id_of(Graph* graph) { return static_cast<RemoteGraph*>(graph)->id; }

template <typename... T>
uint32_t create_kernel(Graph* graph, uint32_t kernel, const T&... values) {
  Arguments arguments;
  (arguments.add(values), ...);
  const auto turn = take_turn(id_of(graph));
  wire.send(Call::kCreateKernel, kernel, arguments.words);
  return wire.receive<uint32_t>();
}

void bind(Call call, uint32_t operation, Tensor& tensor) {
  const auto& remote = static_cast<RemoteTensor&>(tensor);
  const auto turn = take_turn(remote.graph);
  wire.send(call, operation, remote.id);
}

}  // namespace

}  // namespace bridge

#pragma GCC visibility push(default)
namespace tim::vx {

__attribute__((visibility("default"))) std::shared_ptr<Context> Context::Create() {
  return std::make_shared<bridge::RemoteContext>();
}

// These classes have the vendor's names but not its members. A program allocates the vendor's larger
// object, and touches it only through the functions below and the virtual destructor.
class Operation {
 public:
  explicit Operation(uint32_t id) : id_(id) {}
  virtual ~Operation() = default;
  Operation& BindInput(const std::shared_ptr<Tensor>& tensor);
  Operation& BindOutput(const std::shared_ptr<Tensor>& tensor);

 private:
  uint32_t id_;
};

Operation& Operation::BindInput(const std::shared_ptr<Tensor>& tensor) {
  bridge::bind(bridge::Call::kBindInput, id_, *tensor);
  return *this;
}

Operation& Operation::BindOutput(const std::shared_ptr<Tensor>& tensor) {
  bridge::bind(bridge::Call::kBindOutput, id_, *tensor);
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
        const auto turn = bridge::take_turn(bridge::id_of(graph));
        bridge::wire.send(bridge::Call::kCreateNbg, inputs, outputs, size);
        bridge::wire.send_bytes(nbg, size);
        return bridge::wire.receive<uint32_t>();
      }()) {}

#include "guest_kernels.h"

}  // namespace ops
}  // namespace tim::vx
#pragma GCC visibility pop
