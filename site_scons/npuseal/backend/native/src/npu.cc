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

char* nbgs[kInstances];

// The vendor's loader takes no length and checks no CRC: a damaged NBG hangs, crashes or computes nonsense.
npuseal_status read_pinned(int file, char* bytes) {
  if (read_all(file, bytes, pin.size + 1) != static_cast<ssize_t>(pin.size)) {
    return NPUSEAL_WRONG_NBG_SIZE;
  }
  uint8_t digest[32];
  sha256(bytes, pin.size, digest);
  return memcmp(digest, pin.sha256, sizeof digest) == 0 ? NPUSEAL_OK : NPUSEAL_WRONG_NBG_HASH;
}

void unload(uint32_t instance) {
  free(nbgs[instance]);
  nbgs[instance] = nullptr;
}

}  // namespace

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

bool is_taken(uint32_t instance) { return nbgs[instance]; }

npuseal_status load(uint32_t instance, const char* folder) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/graph.nb", folder) >= PATH_MAX) return NPUSEAL_PATH_TOO_LONG;
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return NPUSEAL_NO_NBG;
  char* bytes = nbgs[instance] = static_cast<char*>(malloc(pin.size + 1));
  const npuseal_status status = bytes ? read_pinned(file, bytes) : NPUSEAL_NO_MEMORY;
  close(file);
  if (status) unload(instance);
  return status;
}

npuseal_status start(uint32_t instance) {
  if (!vx::create_graph(instance)) return NPUSEAL_NO_GRAPH;
  vx::add_nbg(instance, nbgs[instance]);
  return vx::prepare(instance) ? NPUSEAL_OK : NPUSEAL_NBG_REFUSED;
}

void stop(uint32_t instance) {
  vx::release(instance);
  unload(instance);
}

npuseal_status put(uint32_t instance, const char* input) {
  for (uint32_t i = 0; i < table().input_count; input += tensor_rows()[i++].bytes) {
    if (!vx::set_input(instance, i, input)) return NPUSEAL_INPUT_REFUSED;
  }
  return NPUSEAL_OK;
}

npuseal_status run(uint32_t instance) { return vx::run(instance) ? NPUSEAL_OK : NPUSEAL_RUN_FAILED; }

npuseal_status get(uint32_t instance, char* output) {
  for (uint32_t i = table().input_count; i < table().tensor_count; output += tensor_rows()[i++].bytes) {
    Guarded buffer(tensor_rows()[i].bytes);
    if (!buffer) return NPUSEAL_NO_MEMORY;
    if (!vx::get_output(instance, i, buffer.data())) return NPUSEAL_NO_OUTPUT;
    if (!buffer.intact()) return NPUSEAL_OVERRUN;
    memcpy(output, buffer.data(), tensor_rows()[i].bytes);
  }
  return NPUSEAL_OK;
}

}  // namespace npuseal::npu
