// What every virtual kernel does: it hands out memory, and records what the driver submits. It executes nothing.
// A kernel is one file, preloaded into the runner, which includes this once. It never enters a bundle.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>

namespace kernel {

// Memory that the NPU can reach.
struct Node {
  char* pointer;  // null once it is released
  uint64_t address, bytes;
};

// What the driver passes with a call.
struct Block {
  char* bytes;

  template <typename T = uint32_t>
  T get(uint32_t offset) const {
    T value;
    memcpy(&value, bytes + offset, sizeof value);
    return value;
  }
  template <typename T>
  void put(uint32_t offset, T value) const {
    memcpy(bytes + offset, &value, sizeof value);
  }
};

constexpr uint64_t kPage = 4096;
inline Node nodes[1 << 16];
inline uint32_t node_count;  // 0 is no node's number
inline uint64_t next_address = 0x10000000;
inline int device = -1;

[[noreturn]] inline void stop(const char* reason) {
  fprintf(stderr, "virtual kernel: %s\n", reason);
  _exit(1);
}

// A page lies unused between two nodes, so that an address past the end of one is in no other.
inline uint32_t add_node(char* pointer, uint64_t bytes) {
  const uint64_t address = next_address + reinterpret_cast<uintptr_t>(pointer) % kPage;
  next_address = (address + bytes + 2 * kPage) / kPage * kPage;
  if (++node_count == sizeof nodes / sizeof *nodes || next_address >> 31) stop("the driver asks for too much memory");
  nodes[node_count] = {pointer, address, bytes};
  return node_count;
}

inline uint32_t allocate(uint64_t bytes) {
  void* pointer = mmap(nullptr, bytes + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pointer == MAP_FAILED) stop("there is no memory for the driver");
  return add_node(static_cast<char*>(pointer), bytes);
}

inline Node& node(uint32_t number) {
  if (number == 0 || number > node_count) stop("the driver names memory that it was not given");
  return nodes[number];
}

// One byte throughout: zero, or the zero point that TIM-VX fills a new tensor with.
inline bool is_untouched(const Node& each) {
  return each.bytes == 0 || memcmp(each.pointer, each.pointer + 1, each.bytes - 1) == 0;
}

// Appends to /tmp/commands. /tmp/memory gets each node as it is now: its address, its size, then its bytes.
inline void submit(const char* commands, size_t size) {
  FILE *log = fopen("/tmp/commands", "a"), *memory = fopen("/tmp/memory", "w");
  bool is_written = log && memory && fwrite(commands, 1, size, log) == size;
  for (uint32_t number = 1; is_written && number <= node_count; ++number) {
    const Node& each = nodes[number];
    if (!each.pointer) continue;
    is_written = fwrite(&each.address, 8, 1, memory) && fwrite(&each.bytes, 8, 1, memory) &&
                 fwrite(each.pointer, 1, each.bytes, memory) == each.bytes;
  }
  if (!is_written || fclose(log) != 0 || fclose(memory) != 0) stop("the submission cannot be recorded");
}

// Stands for the NPU's results. Each byte tells its address, so the runner's output shows where it was read.
// nbg/submission.py has the same formula.
inline void mark_untouched() {
  for (uint32_t number = 1; number <= node_count; ++number) {
    const Node& each = nodes[number];
    if (!each.pointer || !is_untouched(each)) continue;
    for (uint64_t i = 0; i < each.bytes; ++i) each.pointer[i] = static_cast<uint32_t>((each.address + i) * 2654435761) >> 24;
  }
}

inline int open_file(const char* node_path, const char* path, int flags, va_list rest) {
  if (strcmp(path, node_path) == 0) return device = dup(STDERR_FILENO);
  return openat(AT_FDCWD, path, flags, flags & O_CREAT ? va_arg(rest, int) : 0);
}

}  // namespace kernel
