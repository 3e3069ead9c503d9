// The bridge carries TIM-VX calls from an AArch64 program under QEMU (guest.cc) to an x86-64 process that
// holds the vendor's library (server.cc). Both are little-endian and 64-bit. It computes nothing.
#pragma once

#include <cstdint>
#include <cstdio>
#include <vector>

namespace bridge {

constexpr int kRequests = 30, kReplies = 31;  // the server's descriptors

// An image keeps the guest that it was made with, so these numbers never change.
enum class Call : uint32_t {
  kCreateGraph,
  kCreateTensor,
  kCreateKernel,
  kCreateNbg,
  kBindInput,
  kBindOutput,
  kCompile,
  kCompileToBinary,
  kRun,
  kCopyToTensor,
  kCopyFromTensor,
  kSelectGraph,  // for the calls that follow
  kReleaseGraph,
};

[[noreturn]] void lost_peer();

struct Wire {
  FILE *in, *out;

  void send_bytes(const void* data, size_t size) {
    if (size != 0 && fwrite(data, 1, size, out) != size) lost_peer();
  }
  void receive_bytes(void* data, size_t size) {
    if (fflush(out) != 0 || (size != 0 && fread(data, 1, size, in) != size)) lost_peer();
  }

  template <typename... T>
  void send(const T&... values) {
    (send_one(values), ...);
  }
  template <typename T>
  void send_one(const T& value) {
    send_bytes(&value, sizeof value);
  }
  template <typename T>
  void send_one(const std::vector<T>& values) {
    send_one(values.size());
    send_bytes(values.data(), values.size() * sizeof(T));
  }

  template <typename T>
  T receive() {
    T value;
    receive_bytes(&value, sizeof value);
    return value;
  }
  template <typename T>
  std::vector<T> receive_vector() {
    std::vector<T> values(receive<size_t>());
    receive_bytes(values.data(), values.size() * sizeof(T));
    return values;
  }
};

}  // namespace bridge
