// The virtual kernel for /dev/vipcore. interface.h has one release's offsets, and the answers that describe one chip.
#include "interface.h"

#include <cerrno>

#include "memory.h"

namespace kernel {
namespace {

constexpr unsigned long kCall = 30000;
enum Command : uint32_t { kWait = 4, kSubmit = 5, kAllocate = 6, kRelease = 7, kSetTask = 28 };

struct Call {
  uint32_t command, error, bytes;
  char* block;
};

// From release 2 on, a task's pieces are named beforehand. Here there is one task at a time.
struct Piece {
  uint32_t node, bytes;
};
Piece pieces[1 << 12];

void submit_task(Block call) {
  if (!at::has_tasks) return submit(call.get<char*>(0), call.get(16));
  for (uint32_t index = call.get(4); index < call.get(4) + call.get(8); ++index) {
    const Piece& piece = pieces[index % std::size(pieces)];
    submit(node(piece.node).pointer, piece.bytes);
  }
}

void answer(uint32_t command, Block call) {
  switch (command) {
    case kAllocate: {
      const uint32_t number = allocate(call.get(at::allocate_bytes));
      call.put(0, node(number).pointer);
      call.put(8, number);
      return call.put<uint32_t>(at::allocate_address, node(number).address);
    }
    case kRelease:
      node(call.get(0)).pointer = nullptr;
      return;
    case at::map:
      return call.put(at::map_pointer, node(call.get(at::map_node)).pointer);
    case kSubmit:
      return submit_task(call);
    case kWait:
      return mark_untouched();
    case kSetTask:
      if (at::has_tasks && !call.get(4) && !call.get(12)) pieces[call.get(8) % std::size(pieces)] = call.get<Piece>(16);
      return;
    case at::describe:
      memset(call.bytes, 0, at::describe_bytes);
      [[fallthrough]];
    default:
      for (const Answer& each : kAnswers) {
        if (each.command == command) call.put(each.offset, each.value);
      }
  }
}

// Release 1 reads the size of a heap from the device, and maps that. Nothing is ever allocated there.
int with_heap(int file) {
  constexpr uint32_t kBytes = 1 << 20;
  FILE* heap = tmpfile();
  if (!heap || !fwrite(&kBytes, sizeof kBytes, 1, heap) || fflush(heap)) stop("there is no room for a temporary file");
  lseek(fileno(heap), 0, SEEK_SET);
  return dup2(fileno(heap), file);
}

}  // namespace
}  // namespace kernel

extern "C" int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int file = kernel::open_file("/dev/vipcore", path, flags, rest);
  va_end(rest);
  return file >= 0 && file == kernel::device ? kernel::with_heap(file) : file;
}
extern "C" int open64(const char*, int, ...) __attribute__((alias("open")));

extern "C" int ioctl(int file, unsigned long request, kernel::Call* call) {
  using namespace kernel;
  if (file != device || request != kCall) return errno = ENOTTY, -1;
  if (call->command == at::describe && call->bytes != at::describe_bytes) {
    stop("this is not the interface of the driver's release");
  }
  answer(call->command, {call->block});
  return call->error = 0;
}
