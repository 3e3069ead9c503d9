// The part of VIPLite that runs an NBG. The calls are those that TIM-VX's src/tim/lite makes. The numbers were found by
// trying them on the libraries of 1.13 and 2.0, and tests/publish/test_viplite.py runs them there.
#pragma once

#include <cstdint>

namespace viplite {

using Network = struct NetworkObject*;
using Buffer = struct BufferObject*;
using Status = int32_t;

constexpr Status kSuccess = 0;
constexpr uint32_t kOtherInterface = 0x020100;  // later releases give some of these functions other arguments
constexpr int32_t kFromMemory = 2, kFlush = 1, kInvalidate = 2;

// The libraries take a row of bytes for a tensor of any shape and type.
struct Bytes {
  uint32_t rank = 1, size, other_sizes[5] = {}, format = 2, rest[4] = {};
};

#pragma GCC visibility push(default)
extern "C" {

uint32_t vip_get_version();
Status vip_init();  // each call is counted, and needs its vip_destroy
Status vip_destroy();

Status vip_create_network(const void* nbg, uint32_t size, int32_t kind, Network* network);
Status vip_prepare_network(Network network);
Status vip_set_input(Network network, uint32_t index, Buffer buffer);
Status vip_set_output(Network network, uint32_t index, Buffer buffer);
Status vip_run_network(Network network);
Status vip_finish_network(Network network);
Status vip_destroy_network(Network network);

Status vip_create_buffer(const Bytes* parameters, uint32_t size, Buffer* buffer);
void* vip_map_buffer(Buffer buffer);
Status vip_flush_buffer(Buffer buffer, int32_t operation);
Status vip_destroy_buffer(Buffer buffer);

}  // extern "C"
#pragma GCC visibility pop

}  // namespace viplite
