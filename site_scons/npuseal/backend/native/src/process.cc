#include "process.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

#include "table.h"

namespace npuseal {

void fail(const char* reason) {
  fflush(nullptr);  // the vendor's own account comes first
  dprintf(STDERR_FILENO, "npuseal: %s\n", reason);
  _exit(1);
}

void usage(const char* arguments) {
  dprintf(STDERR_FILENO, "expected exactly one of: %s\n", arguments);
  _exit(2);
}

void die_with_parent() {
  const pid_t parent = getppid();
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) fail("the parent process is gone");
}

// SIGALRM's default action ends the process, even inside a driver. An ignored or blocked SIGALRM would be
// inherited from whoever started us.
void arm_watchdog() {
  sigset_t alarms;
  sigemptyset(&alarms);
  sigaddset(&alarms, SIGALRM);
  sigprocmask(SIG_UNBLOCK, &alarms, nullptr);
  signal(SIGALRM, SIG_DFL);
  alarm(table().watchdog_seconds);
}

void disarm_watchdog() { alarm(0); }

void write_all(int descriptor, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = write(descriptor, static_cast<const char*>(data) + done, size - done);
    if (count < 0 && errno != EINTR) fail("the output cannot be written");
    if (count > 0) done += count;
  }
}

}  // namespace npuseal
