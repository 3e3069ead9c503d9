// How the guest of a bridge starts its server, and shares its fate. Each guest is one file, which includes this once.
#pragma once

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "wire.h"

namespace bridge {
namespace {

Wire wire;
pid_t server;

[[noreturn]] void stop(const char* reason, int status) {
  fprintf(stderr, "virtual device: %s\n", reason);
  _exit(status);
}

void start_server(const char* path) {
  int requests[2], replies[2];
  if (pipe2(requests, O_CLOEXEC) != 0 || pipe2(replies, O_CLOEXEC) != 0 || (server = fork()) < 0) {
    stop("the simulator cannot be started", 1);
  }
  if (server == 0) {
    dup2(requests[0], kRequests);
    dup2(replies[1], kReplies);
    execl(path, "server", nullptr);
    stop("there is no simulator here; this library only works on npuseal's virtual device", 127);
  }
  close(requests[0]);
  close(replies[1]);
  wire = {fdopen(replies[0], "r"), fdopen(requests[1], "w")};
}

}  // namespace

// On a device the driver lives in the program's own process, so the program shares the simulator's fate.
void lost_peer() {
  int status = 0;
  waitpid(server, &status, 0);
  if (WIFSIGNALED(status)) stop(strsignal(WTERMSIG(status)), 128 + WTERMSIG(status));
  stop("the simulator has exited", WEXITSTATUS(status) != 0 ? WEXITSTATUS(status) : 1);
}

}  // namespace bridge
