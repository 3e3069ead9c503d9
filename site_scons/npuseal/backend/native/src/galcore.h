// probe_device of vx.h, for the runtimes that reach the NPU through libGAL. Each includes this once.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "vx.h"

extern "C" __attribute__((weak, visibility("default"))) void gcoOS_Allocate();

// libGAL ends the process if it cannot open one of these two nodes, so try them first, as it would.
// The virtual device has no libGAL, and needs no node.
int npuseal::vx::probe_device() {
  if (!gcoOS_Allocate) return 0;
  int node = open("/dev/galcore", O_RDWR | O_CLOEXEC);
  if (node < 0 && errno == ENOENT) node = open("/dev/graphics/galcore", O_RDWR | O_CLOEXEC);
  if (node < 0) return errno;
  close(node);
  return 0;
}
