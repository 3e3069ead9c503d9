// bin/run: runs the pinned NBG on frames from standard input, or on frames that it makes. It cannot compile.
// execution/modes.py is the other end of each mode.
#include <sys/resource.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "lookup.h"
#include "npu.h"
#include "process.h"
#include "state.h"
#include "status.h"

namespace npuseal {
namespace {

constexpr uint32_t kInstance = 0;
int results;  // what was standard output
char *input, *output;
size_t input_bytes, output_bytes;

void check(npuseal_status status) {
  if (status) fail(describe(status));
}

char* allocate(size_t size) {
  char* block = static_cast<char*>(malloc(size + 1));
  if (!block) fail("there is no memory for a frame");
  return block;
}

// graph.nb lies beside the program or, as in a bundle, beside the program's bin folder.
void load_nbg() {
  char folder[PATH_MAX] = {};
  if (readlink("/proc/self/exe", folder, sizeof folder - 1) <= 0) fail("this program cannot find its own file");
  npuseal_status status = NPUSEAL_NO_NBG;
  for (int level = 0; level < 2 && status == NPUSEAL_NO_NBG; ++level) {
    if (char* name = strrchr(folder, '/')) *name = '\0';
    status = npu::load(kInstance, folder);
  }
  check(status);
}

void begin() {
  die_with_parent();
  // The vendor's libraries print to standard output, which must hold nothing but results.
  results = dup(STDOUT_FILENO);
  if (results < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) fail("standard output is closed");
  input = allocate(input_bytes = npu::frame_bytes(kInput));
  output = allocate(output_bytes = npu::frame_bytes(kOutput));
  arm_watchdog();
  load_nbg();
  check(npu::start(kInstance));
  disarm_watchdog();
}

bool read_frame(char* frame, size_t size) {
  const ssize_t count = npu::read_all(STDIN_FILENO, frame, size);
  if (count != 0 && count != static_cast<ssize_t>(size)) fail("the input ends in the middle of a frame");
  return count != 0;
}

void infer() {
  arm_watchdog();
  check(npu::infer(kInstance, input, output));
  disarm_watchdog();  // waiting for the caller is no hang
}

void answer_frame() {
  infer();
  write_all(results, output, output_bytes);
}

void qualify() {
  while (read_frame(input, input_bytes)) answer_frame();
}

// The only mode that carries state. To the others it is tensors like any other.
void stream() {
  const size_t request_bytes = state::frame_bytes(kInput), reply_bytes = state::frame_bytes(kOutput);
  char *request = allocate(request_bytes), *reply = allocate(reply_bytes);
  state::reset(input);
  while (read_frame(request, request_bytes)) {
    state::take(request, input);
    infer();
    state::carry(output, input);
    state::give(output, reply);
    write_all(results, reply, reply_bytes);
  }
}

const char* receive(size_t size) {
  char* bytes = allocate(size);
  if (npu::read_all(STDIN_FILENO, bytes, size) != static_cast<ssize_t>(size)) fail("the request is cut short");
  return bytes;
}

uint32_t receive_number() { return *reinterpret_cast<const uint32_t*>(receive(sizeof(uint32_t))); }

// Marsaglia's xorshift32. The mask keeps floats finite.
void make_frame(const char* mask) {
  static uint32_t state = 0x6e707573;
  for (size_t i = 0; i < input_bytes; ++i) {
    state ^= state << 13;
    state ^= state >> 17;
    state ^= state << 5;
    input[i] = (state >> 24) & mask[i];
  }
}

uint64_t fnv1a(uint64_t digest, const char* bytes, size_t size) {
  for (size_t i = 0; i < size; ++i) digest = (digest ^ static_cast<uint8_t>(bytes[i])) * 0x100000001b3;
  return digest;
}

uint64_t microseconds(const timeval& time) { return time.tv_sec * 1000000 + time.tv_usec; }

void soak() {
  const uint32_t frames = receive_number();
  const char* mask = receive(input_bytes);
  uint64_t inputs = 0xcbf29ce484222325, outputs = inputs;
  for (uint32_t frame = 0; frame < frames; ++frame) {
    make_frame(mask);
    answer_frame();
    inputs = fnv1a(inputs, input, input_bytes);
    outputs = fnv1a(outputs, output, output_bytes);
    rusage used;
    if (getrusage(RUSAGE_SELF, &used) != 0) fail("the kernel does not say what this process uses");
    const uint64_t readings[] = {inputs, outputs, static_cast<uint64_t>(used.ru_maxrss),
                                 microseconds(used.ru_utime) + microseconds(used.ru_stime)};
    write_all(results, readings, sizeof readings);
  }
}

uint64_t nanoseconds(const timespec& time) { return time.tv_sec * 1000000000 + time.tv_nsec; }

uint64_t now() {
  timespec time;
  if (clock_gettime(CLOCK_MONOTONIC, &time) != 0) fail("there is no monotonic clock");
  return nanoseconds(time);
}

void bench() {
  const uint32_t frames = receive_number();
  const char* mask = receive(input_bytes);
  const uint32_t table_bytes = receive_number();
  if (table_bytes != 0 && (output_bytes != input_bytes || (table_bytes != 256 && table_bytes != 256 * input_bytes))) {
    fail("the table does not fit the graph");
  }
  const auto* table = reinterpret_cast<const uint8_t*>(receive(table_bytes));
  timespec tick;
  if (clock_getres(CLOCK_MONOTONIC, &tick) != 0) fail("there is no monotonic clock");
  for (uint32_t frame = 0; frame < frames; ++frame) {
    make_frame(mask);
    arm_watchdog();
    const uint64_t start = now();
    check(npu::put(kInstance, input));
    const uint64_t copied = now();
    check(npu::run(kInstance));
    const uint64_t ran = now();
    check(npu::get(kInstance, output));
    const uint64_t read = now();
    disarm_watchdog();
    write_all(results, output, output_bytes);
    // The CPU comes second, so that its answer cannot stand in for one that the NPU did not give.
    const uint64_t cpu_start = now();
    if (table_bytes != 0) look_up(table, table_bytes, input, output, input_bytes);
    const uint64_t readings[] = {now() - cpu_start, ran - copied, read - start, nanoseconds(tick)};
    write_all(results, readings, sizeof readings);
  }
}

}  // namespace
}  // namespace npuseal

int main(int count, char** arguments) {
  using namespace npuseal;
  const char* mode = count == 2 ? arguments[1] : "";
  const bool is_soak = strcmp(mode, "soak") == 0, is_bench = strcmp(mode, "bench") == 0;
  const bool is_stream = strcmp(mode, "stream") == 0;
  if (!is_soak && !is_bench && !is_stream && strcmp(mode, "qualify") != 0) usage("qualify, stream, soak, bench");
  begin();
  is_soak ? soak() : is_bench ? bench() : is_stream ? stream() : qualify();
  _exit(0);
}
