/* handles FOLDER threads|misuse|leaks */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "library.h"

typedef CALL(handle) handle;
typedef unsigned char frame[INPUT_BYTES];
static const char *folder;

static npuseal_status create(uint32_t mode, handle **made) {
  const npuseal_options options = {mode, folder, NULL, NULL};
  return CALL(create)(&options, made);
}

static npuseal_status infer(handle *graph, int code, frame output) {
  frame input;
  memset(input, code, sizeof input);
  return CALL(infer)(graph, input, sizeof input, output, OUTPUT_BYTES);
}

static void *compare_with_cpu(void *first_code) {
  handle *npu, *cpu;
  int wrong = create(NPUSEAL_STRICT, &npu) + create(NPUSEAL_CPU, &cpu);
  for (int code = *(int *)first_code; code < *(int *)first_code + 20; ++code) {
    frame found, expected;
    wrong += infer(npu, code, found) || infer(cpu, code, expected) || memcmp(found, expected, sizeof found);
  }
  npuseal_stats stats;
  wrong += CALL(stats)(npu, &stats) + CALL(destroy)(npu) + CALL(destroy)(cpu);
  fprintf(stderr, "thread: %lu on the NPU, %d wrong\n", stats.npu_frames, wrong);
  return NULL;
}

static void threads(void) {
  pthread_t workers[4];
  int codes[] = {88, 108, 128, 148};
  handle *first;
  create(NPUSEAL_STRICT, &first); /* the simulator ends with the thread that started it */
  for (int i = 0; i < 4; ++i) pthread_create(&workers[i], NULL, compare_with_cpu, &codes[i]);
  for (int i = 0; i < 4; ++i) pthread_join(workers[i], NULL);
}

static int overlap(void *own, const void *input, void *output) {
  handle *graph = *(handle **)own;
  npuseal_stats stats;
  fprintf(stderr, "from the callback: %d %d %d\n", CALL(infer)(graph, input, INPUT_BYTES, output, OUTPUT_BYTES),
          CALL(stats)(graph, &stats), CALL(destroy)(graph));
  return 0;
}

static int refuse(void *context, const void *input, void *output) { return !context && input && output; }

static void misuse(void) {
  handle *first, *second, *more;
  frame output;
  const npuseal_options overlapping = {NPUSEAL_CPU, NULL, overlap, &first}, refusing = {NPUSEAL_CPU, NULL, refuse, NULL};
  int count = !CALL(create)(&overlapping, &first) + !CALL(create)(&refusing, &second);
  fprintf(stderr, "callbacks: %d %d\n", infer(first, 0, output), infer(second, 0, output));
  npuseal_status status;
  while (!(status = create(NPUSEAL_CPU, &more))) ++count;
  fprintf(stderr, "handles: %d, then %d\n", count, status);
  CALL(destroy)(first);
  fprintf(stderr, "closed: %d %d\n", infer(more, 0, output), CALL(destroy)(first));
}

/* More often than there are instances, so that losing one each time would show in the status too. */
static void leaks(void) {
  int before = 0;
  npuseal_status status = 0;
  for (int round = 0; round < 70; ++round) {
    if (round == 2) before = mallinfo().uordblks;
    handle *graph;
    status = create(NPUSEAL_STRICT, &graph);
    CALL(destroy)(graph);
  }
  fprintf(stderr, "grew: %d bytes, status %d\n", mallinfo().uordblks - before, status);
}

int main(int count, char **arguments) {
  const char *test = arguments[count - 1];
  folder = arguments[1];
  strcmp(test, "threads") == 0 ? threads() : strcmp(test, "misuse") == 0 ? misuse() : leaks();
}
