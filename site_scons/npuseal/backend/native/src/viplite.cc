// The running half of vx.h, on VIPLite. It takes the place of vx.cc under runtime=viplite.
#include "viplite.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <new>

#include "vx.h"

extern "C" __attribute__((weak, visibility("default"))) void vip_query_hardware();

namespace npuseal::vx {
namespace {

using namespace viplite;

struct Instance {
  Network network;
  bool is_open, is_prepared;
};

struct Tensor {
  Buffer buffer;
  void* bytes;
};
static_assert(sizeof(Tensor) <= sizeof(Slot));

Instance instances[kInstances];

Tensor& tensor(uint32_t instance, uint32_t index) {
  return *std::launder(reinterpret_cast<Tensor*>(&tensor_slots[instance * table().tensor_count + index]));
}

}  // namespace

// The virtual device has only the functions that are called here, and needs no node.
int probe_device() {
  if (!vip_query_hardware) return 0;
  const int node = open("/dev/vipcore", O_RDWR | O_CLOEXEC);
  if (node < 0) return errno;
  close(node);
  return 0;
}

bool create_graph(uint32_t instance) {
  bool is_made = instances[instance].is_open = vip_get_version() < kOtherInterface && vip_init() == kSuccess;
  for (uint32_t index = 0; is_made && index < table().tensor_count; ++index) {
    Bytes row{};
    row.size = tensor_rows()[index].bytes;
    Buffer buffer = nullptr;
    is_made = vip_create_buffer(&row, sizeof row, &buffer) == kSuccess;
    if (is_made) tensor(instance, index) = {buffer, vip_map_buffer(buffer)};
    is_made = is_made && tensor(instance, index).bytes;
  }
  return is_made;
}

// Policy sees the constant kind: another would make the library take `nbg` for a path.
void add_nbg(uint32_t instance, const char* nbg) {
  Network network = nullptr;
  if (vip_create_network(nbg, pin.size, kFromMemory, &network) == kSuccess) instances[instance].network = network;
}

bool prepare(uint32_t instance) {
  Instance& self = instances[instance];
  bool is_bound = self.is_prepared = self.network && vip_prepare_network(self.network) == kSuccess;
  for (uint32_t index = 0, inputs = table().input_count; is_bound && index < table().tensor_count; ++index) {
    const Buffer buffer = tensor(instance, index).buffer;
    is_bound = (index < inputs ? vip_set_input(self.network, index, buffer)
                               : vip_set_output(self.network, index - inputs, buffer)) == kSuccess;
  }
  return is_bound;
}

bool set_input(uint32_t instance, uint32_t index, const void* data) {
  memcpy(tensor(instance, index).bytes, data, tensor_rows()[index].bytes);
  return vip_flush_buffer(tensor(instance, index).buffer, kFlush) == kSuccess;
}

bool run(uint32_t instance) { return vip_run_network(instances[instance].network) == kSuccess; }

bool get_output(uint32_t instance, uint32_t index, void* data) {
  if (vip_flush_buffer(tensor(instance, index).buffer, kInvalidate) != kSuccess) return false;
  memcpy(data, tensor(instance, index).bytes, tensor_rows()[index].bytes);
  return true;
}

void release(uint32_t instance) {
  Instance& self = instances[instance];
  if (self.is_prepared) vip_finish_network(self.network);
  if (self.network) vip_destroy_network(self.network);
  for (uint32_t index = 0; index < table().tensor_count; ++index) {
    if (tensor(instance, index).buffer) vip_destroy_buffer(tensor(instance, index).buffer);
    tensor(instance, index) = {};
  }
  if (self.is_open) vip_destroy();
  self = {};
}

}  // namespace npuseal::vx
