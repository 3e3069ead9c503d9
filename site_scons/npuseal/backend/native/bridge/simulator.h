// What the server of every bridge does about the simulator. Each server is one file, which includes this once.
#pragma once

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>

#include "wire.h"

namespace bridge {

void lost_peer() { _exit(0); }  // the program is done

namespace {

// The runner hands over the NBG that ships. Where the simulator cannot run that one, the host has staged another.
std::vector<char> simulated_nbg(std::vector<char> shipped) {
  std::ifstream file("/stage/simulated.nb", std::ios::binary);
  return file ? std::vector<char>(std::istreambuf_iterator<char>(file), {}) : shipped;
}

// The simulator says this, and then hangs.
ssize_t pass_on(void* descriptor, const char* text, size_t size) {
  static constexpr char kFatal[] = "MMU exception is detected";
  const ssize_t count = write(*static_cast<int*>(descriptor), text, size);
  if (memmem(text, size, kFatal, sizeof kFatal - 1)) abort();
  return count;
}

void watch_simulator() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  fflush(stdout);  // what it said as it was loaded
  static int descriptors[] = {STDOUT_FILENO, STDERR_FILENO};
  stdout = fopencookie(&descriptors[0], "w", {nullptr, pass_on, nullptr, nullptr});
  stderr = fopencookie(&descriptors[1], "w", {nullptr, pass_on, nullptr, nullptr});
  for (FILE* stream : {stdout, stderr}) setvbuf(stream, nullptr, _IONBF, 0);  // its last words must survive its crash
}

}  // namespace
}  // namespace bridge
