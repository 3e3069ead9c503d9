/* application FOLDER MODE CALLBACK: twice opens the library, and runs five frames through it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

static int fill(void *context, const void *input, void *output) {
  (void)input;
  memset(output, 7, OUTPUT_BYTES);
  return strcmp(context, "failing") == 0;
}

static const char *said(npuseal_status status) { return status ? CALL(message)(status) : "ok"; }

int main(int count, char **arguments) {
  static unsigned char input[INPUT_BYTES], output[OUTPUT_BYTES];
  const npuseal_options options = {atoi(arguments[2]), arguments[1], count > 3 ? fill : NULL, arguments[3]};
  for (int round = 0; round < 2; ++round) {
    CALL(handle) *handle;
    fprintf(stderr, "open: %s\n", said(CALL(create)(&options, &handle)));
    fprintf(stderr, "short: %s\n", said(CALL(infer)(handle, input, sizeof input - 1, output, sizeof output)));
    for (unsigned frame = 0; frame < 5; ++frame) {
      for (size_t i = 0; i < sizeof input; ++i) input[i] = i + frame;
      const npuseal_status error = CALL(infer)(handle, input, sizeof input, output, sizeof output);
      fputs(error ? "error: " : "frame: ", stderr);
      for (size_t i = 0; i < sizeof output && !error; ++i) fprintf(stderr, "%02x", output[i]);
      fprintf(stderr, "%s\n", error ? said(error) : "");
    }
    npuseal_stats c = {0};
    CALL(stats)(handle, &c);
    fprintf(stderr, "counters: %lu %lu %lu %u\n", c.npu_frames, c.cpu_frames, c.failed_frames, c.npu_starts);
    fprintf(stderr, "failure: %s\n", said(c.failure));
    CALL(destroy)(handle);
    fprintf(stderr, "closed: %s\n", said(CALL(infer)(handle, input, sizeof input, output, sizeof output)));
  }
}
