/* node FOLDER missing|denied|present: the library in a process that has a driver, and a device node in that state. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

static const char *state;

void gcoOS_Allocate(void) {}
void vip_query_hardware(void) {}

/* The virtual device has no node, so this takes the place of the C library's function. */
int open64(const char *path, int flags, ...);
int open(const char *path, int flags, ...) {
  if (strncmp(path, "/dev/", 5) != 0 || strcmp(state, "missing") == 0) return open64(path, flags);
  errno = EACCES;
  return strcmp(state, "denied") == 0 ? -1 : open64("/stage/a", 0);
}

int main(int count, char **arguments) {
  static unsigned char input[INPUT_BYTES], output[OUTPUT_BYTES];
  npuseal_options options = {NPUSEAL_STRICT, arguments[1], NULL, NULL};
  CALL(handle) *strict, *hybrid;
  npuseal_stats stats;
  state = arguments[count - 1];
  fprintf(stderr, "strict: %d\n", CALL(create)(&options, &strict));
  options.mode = NPUSEAL_HYBRID;
  CALL(create)(&options, &hybrid);
  const npuseal_status status = CALL(infer)(hybrid, input, sizeof input, output, sizeof output);
  CALL(stats)(hybrid, &stats);
  fprintf(stderr, "hybrid: %d, frames %lu %lu, failure %d\n", status, stats.npu_frames, stats.cpu_frames, stats.failure);
}
