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

  const npuseal_tensor *x = &npuseal_erf_mask_inputs[0], *y = &npuseal_erf_mask_outputs[0];
  npuseal_erf_mask_handle *mask;
  npuseal_status status = npuseal_erf_mask_create(&options, &mask);
  for (int real = -2; real <= 2 && status == NPUSEAL_OK; ++real) {
    uint8_t input[NPUSEAL_ERF_MASK_INPUT_BYTES], output[NPUSEAL_ERF_MASK_OUTPUT_BYTES];
    memset(input, (int)(real / x->scale) + x->zero_point, sizeof input);
    status = npuseal_erf_mask_infer(mask, input, sizeof input, output, sizeof output);
    if (status == NPUSEAL_OK) printf("erf(%+d) = %+.3f\n", real, (output[0] - y->zero_point) * y->scale);
  }
  if (status != NPUSEAL_OK) printf("error %d: %s\n", (int)status, npuseal_erf_mask_message(status));

  npuseal_stats stats;
  if (npuseal_erf_mask_stats(mask, &stats) == NPUSEAL_OK) {
    printf("%" PRIu64 " frames on the NPU, %" PRIu64 " on the CPU\n", stats.npu_frames, stats.cpu_frames);
    if (stats.failure) printf("the NPU was given up: %s\n", npuseal_erf_mask_message(stats.failure));
  }
  npuseal_erf_mask_destroy(mask);
  return status != NPUSEAL_OK;
}
