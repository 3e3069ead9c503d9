#include "npu.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>

#include "guarded.h"
#include "sha256.h"
#include "vx.h"

namespace npuseal::npu {
namespace {

char* nbg;

// The vendor's loader takes no length and checks no CRC: a damaged NBG hangs, crashes or computes nonsense.
Error read_pinned(int file, char* bytes) {
  if (read_all(file, bytes, pin.size + 1) != static_cast<ssize_t>(pin.size)) {
    return "graph.nb is not the NBG that this program was built for: its size differs";
  }
  uint8_t digest[32];
  sha256(bytes, pin.size, digest);
  if (memcmp(digest, pin.sha256, sizeof digest) != 0) {
    return "graph.nb is not the NBG that this program was built for: its SHA-256 differs";
  }
  return nullptr;
}

}  // namespace

const char kNotFound[] = "graph.nb cannot be opened; it belongs beside this file, or one folder up";

size_t frame_bytes(Role role) {
  size_t bytes = 0;
  for (uint32_t i = 0; i < table().tensor_count; ++i) {
    if (tensor_rows()[i].role == role) bytes += tensor_rows()[i].bytes;
  }
  return bytes;
}

ssize_t read_all(int descriptor, void* data, size_t size) {
  size_t done = 0;
  while (done < size) {
    const ssize_t count = read(descriptor, static_cast<char*>(data) + done, size - done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) done += count;
  }
  return done;
}

Error load(const char* folder) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/graph.nb", folder) >= PATH_MAX) return "the path of graph.nb is too long";
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return kNotFound;
  char* bytes = static_cast<char*>(malloc(pin.size + 1));
  const Error error = bytes ? read_pinned(file, bytes) : "there is no memory for the NBG";
  close(file);
  free(error ? bytes : nbg);
  if (!error) nbg = bytes;
  return error;
}

Error start() {
  if (!vx::create_graph(0)) return "TIM-VX did not create the graph and its tensors";
  vx::add_nbg(0, nbg);
  return vx::prepare(0) ? nullptr : "the driver refused the NBG; is it for this chip and this driver?";
}

Error put(const char* input) {
  for (uint32_t i = 0; i < table().input_count; input += tensor_rows()[i++].bytes) {
    if (!vx::set_input(0, i, input)) return "the driver refused an input";
  }
  return nullptr;
}

Error run() { return vx::run(0) ? nullptr : "the NPU failed to run the graph"; }

Error get(char* output) {
  for (uint32_t i = table().input_count; i < table().tensor_count; output += tensor_rows()[i++].bytes) {
    Guarded buffer(tensor_rows()[i].bytes);
    if (!buffer) return "there is no memory for an output";
    if (!vx::get_output(0, i, buffer.data())) return "the driver gave no output";
    if (!buffer.intact()) return "a canary changed: the driver wrote outside an output buffer";
    memcpy(output, buffer.data(), tensor_rows()[i].bytes);
  }
  return nullptr;
}

}  // namespace npuseal::npu
