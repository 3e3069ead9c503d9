// The virtual kernel for /dev/galcore. interface.h has one release's offsets, and the answers that describe one chip.
#include "interface.h"

#include <cerrno>

#include "memory.h"

namespace kernel {
namespace {

constexpr unsigned long kCall = 30000;
enum Command : uint32_t {
  kAllocate = 6,
  kWrap = 7,
  kRelease = 8,
  kLock = 9,
  kCommit = 18,
  kSignal = 20,
};
enum Signal : uint32_t { kCreate = 0, kWait = 3 };

uint32_t signal_count;
bool is_busy;  // something was submitted, and the driver has not waited for it yet

void describe(Block call, uint32_t command) {
  bool is_cleared = false;
  for (const Answer& answer : kAnswers) {
    if (answer.command != command) continue;
    if (!is_cleared) memset(call.bytes + at::payload, 0, at::call_bytes - at::payload);
    is_cleared = true;
    call.put(answer.offset, answer.value);
  }
}

void answer(Block call) {
  switch (const uint32_t command = call.get(0)) {
    case kAllocate:
      call.put(at::allocate_node, allocate(call.get<uint64_t>(at::payload)));
      return call.put(at::allocate_pool, at::virtual_pool);
    case kWrap: {
      const uint64_t bytes = call.get(at::wrap_size);
      call.put(at::wrap_node, add_node(call.get<char*>(at::wrap_pointer), bytes));
      return call.put(at::wrap_bytes, bytes);
    }
    case kRelease:
      node(call.get(at::payload)).pointer = nullptr;
      return;
    case kLock: {
      const Node& locked = node(call.get(at::payload));
      call.put(at::lock_address, locked.address);
      call.put(at::lock_physical, locked.address);
      return call.put(at::lock_pointer, locked.pointer);
    }
    case kCommit:
      is_busy = true;
      return submit(call.get<char*>(at::commit_pointer) + call.get(at::commit_start), call.get(at::commit_bytes));
    case kSignal:
      if (call.get(at::payload) == kCreate) call.put(at::payload + 4, ++signal_count);
      if (call.get(at::payload) == kWait && is_busy) mark_untouched(), is_busy = false;
      return;
    default:
      return describe(call, command);
  }
}

}  // namespace
}  // namespace kernel

extern "C" int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = kernel::open_file("/dev/galcore", path, flags, rest);
  va_end(rest);
  return file;
}
extern "C" int open64(const char*, int, ...) __attribute__((alias("open")));

// The argument is the block's address and size, once for input and once for output.
extern "C" int ioctl(int file, unsigned long request, const uint64_t* buffers) {
  using namespace kernel;
  if (file != device) return errno = ENOTTY, -1;
  if (request != kCall) return 0;  // for its profiler
  if (buffers[1] != at::call_bytes || buffers[2] != buffers[0]) stop("this is not the interface of the driver's release");
  const Block call{reinterpret_cast<char*>(buffers[0])};
  answer(call);
  call.put(at::status, 0);
  return 0;
}
