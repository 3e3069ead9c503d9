// bin/compile: builds the table's graph and writes its NBG. It never runs the graph.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "guarded.h"
#include "process.h"
#include "vx.h"

#define ROOT "/tmp/npuseal-compile"

namespace npuseal {
namespace {

// The vendor's compiler drops files in the working folder, and crashes if it cannot.
void enter(const char* out, const char* scratch) {
  struct stat root;
  if (mkdir(ROOT, 0700) != 0 && errno != EEXIST) fail("the temporary root cannot be made");
  if (lstat(ROOT, &root) != 0 || !S_ISDIR(root.st_mode) || root.st_uid != geteuid()) {
    fail("the temporary root is not this user's own folder");
  }
  if (mkdir(out, 0700) != 0 || mkdir(scratch, 0700) != 0 || chdir(scratch) != 0) {
    fail("this attempt's folders cannot be made, or are left from an earlier run");
  }
}

[[noreturn]] void compile(const char* out, const char* scratch, const char* path) {
  die_with_parent();
  arm_watchdog();
  enter(out, scratch);
  if (!vx::create_graph(0)) fail("TIM-VX did not create the graph and its tensors");
  add_operations();

  size_t room = 0;
  if (!vx::measure_nbg(&room) || room == 0) fail("the vendor's compiler refused the graph");
  Guarded nbg(room);
  if (!nbg) fail("there is no memory for the NBG");
  size_t size = room;  // the second answer may be smaller than the first
  if (!vx::write_nbg(nbg.data(), &size) || size == 0) fail("the vendor's compiler gave no NBG");
  if (size > room || !nbg.intact()) fail("the vendor's compiler wrote more than it had asked room for");

  const int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) fail("the NBG's file cannot be made");
  write_all(file, nbg.data(), size);
  if (close(file) != 0) fail("the NBG's file cannot be written");
  fflush(nullptr);
  _exit(0);
}

}  // namespace
}  // namespace npuseal

int main(int count, char** arguments) {
  using namespace npuseal;
  if (count == 2) {
    if (strcmp(arguments[1], "--a1") == 0) compile(ROOT "/a1", ROOT "/a1-scratch", ROOT "/a1/graph.nb");
    if (strcmp(arguments[1], "--a2") == 0) compile(ROOT "/a2", ROOT "/a2-scratch", ROOT "/a2/graph.nb");
    if (strcmp(arguments[1], "--describe") == 0) {
      write_all(STDOUT_FILENO, description, strlen(description));
      return 0;
    }
  }
  usage("--describe, --a1, --a2");
}
