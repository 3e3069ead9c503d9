// bin/run: runs the pinned NBG on frames from standard input. It cannot compile.
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <cstring>

#include "npu.h"
#include "process.h"

namespace npuseal {
namespace {

int results;  // what was standard output
char *input, *output;
size_t input_bytes, output_bytes;

void check(npu::Error error) {
  if (error) fail(error);
}

// graph.nb lies beside the program or, as in a bundle, beside the program's bin folder.
void load_nbg() {
  char folder[PATH_MAX] = {};
  if (readlink("/proc/self/exe", folder, sizeof folder - 1) <= 0) fail("this program cannot find its own file");
  npu::Error error = npu::kNotFound;
  for (int level = 0; level < 2 && error == npu::kNotFound; ++level) {
    if (char* name = strrchr(folder, '/')) *name = '\0';
    error = npu::load(folder);
  }
  check(error);
}

void begin() {
  die_with_parent();
  // The vendor's libraries print to standard output, which must hold nothing but results.
  results = dup(STDOUT_FILENO);
  if (results < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) fail("standard output is closed");
  input = static_cast<char*>(malloc(input_bytes = npu::frame_bytes(kInput)));
  output = static_cast<char*>(malloc(output_bytes = npu::frame_bytes(kOutput)));
  if (!input || !output) fail("there is no memory for a frame");
  arm_watchdog();
  load_nbg();
  check(npu::start());
  disarm_watchdog();
}

bool read_frame() {
  const ssize_t count = npu::read_all(STDIN_FILENO, input, input_bytes);
  if (count != 0 && count != static_cast<ssize_t>(input_bytes)) fail("the input ends in the middle of a frame");
  return count != 0;
}

void answer_frame() {
  arm_watchdog();
  check(npu::infer(input, output));
  disarm_watchdog();  // waiting for the caller is no hang
  write_all(results, output, output_bytes);
}

}  // namespace
}  // namespace npuseal

int main(int count, char** arguments) {
  using namespace npuseal;
  if (count != 2 || strcmp(arguments[1], "qualify") != 0) usage("qualify");
  begin();
  while (read_frame()) answer_frame();
  _exit(0);
}
