// The AArch64 VIPLite of the virtual device, and the interface library that runtime=viplite links against.
// It never enters a bundle.
#include <map>
#include <mutex>

#include "peer.h"
#include "viplite.h"
#include "viplite_wire.h"

namespace viplite {

// The processor and the NPU each see their own bytes until a flush, as with a real cache.
struct BufferObject {
  std::vector<char> cached, shared;
};

struct NetworkObject {
  std::vector<char> nbg;
  std::map<uint32_t, Buffer> inputs, outputs;
  uint64_t loaded = 0;  // the server's name for it
};

namespace {

using bridge::Errand, bridge::wire;

constexpr Status kFailure = -1;
std::mutex wire_mutex;

}  // namespace

uint32_t vip_get_version() { return 0x020003; }
Status vip_init() { return kSuccess; }
Status vip_destroy() { return kSuccess; }

Status vip_create_network(const void* nbg, uint32_t size, int32_t kind, Network* network) {
  if (kind != kFromMemory) bridge::stop("only an NBG in memory is bridged", 1);
  *network = new NetworkObject{{static_cast<const char*>(nbg), static_cast<const char*>(nbg) + size}, {}, {}};
  return kSuccess;
}

Status vip_prepare_network(Network network) {
  const std::lock_guard turn(wire_mutex);
  if (bridge::server == 0) bridge::start_server("/simulator/bin/viplite_server");
  wire.send(Errand::kLoad, network->nbg);
  return (network->loaded = wire.receive<uint64_t>()) ? kSuccess : kFailure;
}

Status vip_set_input(Network network, uint32_t index, Buffer buffer) {
  network->inputs[index] = buffer;
  return network->loaded ? kSuccess : kFailure;
}

Status vip_set_output(Network network, uint32_t index, Buffer buffer) {
  network->outputs[index] = buffer;
  return network->loaded ? kSuccess : kFailure;
}

Status vip_run_network(Network network) {
  const std::lock_guard turn(wire_mutex);
  wire.send(Errand::kRun, network->loaded, network->inputs.size(), network->outputs.size());
  for (const auto* side : {&network->inputs, &network->outputs}) {
    for (const auto& [index, buffer] : *side) wire.send(buffer->shared);
  }
  if (!wire.receive<bool>()) return kFailure;
  for (const auto& [index, buffer] : network->outputs) buffer->shared = wire.receive_vector<char>();
  return kSuccess;
}

Status vip_finish_network(Network network) {
  const std::lock_guard turn(wire_mutex);
  wire.send(Errand::kUnload, network->loaded);
  network->loaded = wire.receive<uint64_t>();
  return kSuccess;
}

Status vip_destroy_network(Network network) { return delete network, kSuccess; }

Status vip_create_buffer(const Bytes* parameters, uint32_t, Buffer* buffer) {
  *buffer = new BufferObject{std::vector<char>(parameters->size), std::vector<char>(parameters->size)};
  return kSuccess;
}

void* vip_map_buffer(Buffer buffer) { return buffer->cached.data(); }

Status vip_flush_buffer(Buffer buffer, int32_t operation) {
  if (operation == kFlush) buffer->shared = buffer->cached;
  if (operation == kInvalidate) memcpy(buffer->cached.data(), buffer->shared.data(), buffer->cached.size());
  return operation == kFlush || operation == kInvalidate ? kSuccess : kFailure;
}

Status vip_destroy_buffer(Buffer buffer) { return delete buffer, kSuccess; }

}  // namespace viplite
