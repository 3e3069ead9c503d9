/* mask FOLDER cpu|hybrid|strict: runs erf_mask, as published in FOLDER, on a few frames. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "npuseal_erf_mask.h"

int main(int count, char **arguments) {
  const char *mode = count == 3 ? arguments[2] : "";
  npuseal_options options = {.folder = arguments[1]}; /* the NPU is off until it is asked for */
  if (strcmp(mode, "hybrid") == 0) {
    options.mode = NPUSEAL_HYBRID;
  } else if (strcmp(mode, "strict") == 0) {
    options.mode = NPUSEAL_STRICT;
  } else if (strcmp(mode, "cpu") != 0) {
    fputs("usage: mask FOLDER cpu|hybrid|strict\n", stderr);
    return 2;
  }

  npuseal_error error = npuseal_erf_mask_open(&options);
  for (int code = 64; code <= 192 && !error; code += 32) {
    uint8_t input[NPUSEAL_ERF_MASK_INPUT_BYTES], output[NPUSEAL_ERF_MASK_OUTPUT_BYTES];
    memset(input, code, sizeof input);
    error = npuseal_erf_mask_run(input, sizeof input, output, sizeof output);
    if (!error) printf("erf(%+.0f) = %+.3f\n", (code - 128) / 32.0, (output[0] - 128) / 128.0);
  }
  npuseal_erf_mask_close();

  npuseal_counters counters;
  npuseal_erf_mask_counters(&counters);
  printf("%" PRIu64 " frames on the NPU, %" PRIu64 " on the CPU\n", counters.npu_frames, counters.cpu_frames);
  if (error || counters.failure) printf("%s: %s\n", error ? "error" : "fell back", error ? error : counters.failure);
  return error != NULL;
}
