/* state FOLDER: streams the graph of tests/test_state.py in hybrid mode, with a callback that computes it too. */
#include <stdio.h>
#include <string.h>

#include "npuseal_total.h"

enum { SIZE = NPUSEAL_TOTAL_INPUT_BYTES, FRAMES = 4 };

static int compute(void *calls, const void *input, void *output) {
  const npuseal_tensor *ins = npuseal_total_whole_inputs, *outs = npuseal_total_whole_outputs;
  const int8_t *in = input;
  int8_t *out = output;
  for (int i = 0; i < SIZE; ++i) {
    const int sum = in[ins[0].offset + i], x = in[ins[1].offset + i], last = in[ins[2].offset + i];
    out[outs[0].offset + i] = (int8_t)(x + x + ins[2].zero_point);
    out[outs[1].offset + i] = (int8_t)(sum + x - ins[0].zero_point + last - ins[2].zero_point);
    out[outs[2].offset + i] = (int8_t)(sum + x);
  }
  return ++*(int *)calls == 2; /* it fails once, after it has written */
}

int main(int count, char **arguments) {
  int calls = 0;
  const npuseal_options options = {NPUSEAL_HYBRID, arguments[count - 1], compute, &calls};
  npuseal_total_handle *handle, *other;
  int8_t x[SIZE], y[NPUSEAL_TOTAL_OUTPUT_BYTES];
  if (npuseal_total_create(&options, &handle) || npuseal_total_create(&options, &other)) return 1;
  for (int frame = 0; frame < 3 * FRAMES; ++frame) {
    if (frame == FRAMES && npuseal_total_reset(handle)) return 1;
    for (int i = 0; i < SIZE; ++i) x[i] = (int8_t)(frame % FRAMES + i);
    if (frame >= 2 * FRAMES) {
      if (npuseal_total_infer(other, x, sizeof x, y, sizeof y)) return 1;
    } else if (npuseal_total_infer(handle, x, sizeof x, y, sizeof y)) {
      if (npuseal_total_infer(handle, x, sizeof x, y, sizeof y)) return 1;
    }
    for (int i = 0; i < SIZE; ++i) fprintf(stderr, "%d ", y[i]);
  }
  npuseal_stats stats;
  if (npuseal_total_stats(handle, &stats) || npuseal_total_destroy(handle)) return 1;
  fprintf(stderr, "%lu %lu %lu\n", stats.npu_frames, stats.cpu_frames, stats.failed_frames);
  return 0;
}
