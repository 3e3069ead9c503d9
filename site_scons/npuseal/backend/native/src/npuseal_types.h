/* What every graph's library shares. */
#ifndef NPUSEAL_TYPES_1
#define NPUSEAL_TYPES_1

#include <stddef.h>
#include <stdint.h>

enum {
  NPUSEAL_CPU = 0,    /* The NPU is never touched. */
  NPUSEAL_HYBRID = 1, /* The NPU until its first failure; the CPU for that frame and every later one. */
  NPUSEAL_STRICT = 2  /* The NPU or an error. After its first failure, every frame is an error. */
};

/* Null for success, and otherwise the reason, which is valid while the library is loaded. */
typedef const char *npuseal_error;

typedef struct {
  uint32_t mode;
  /* The published folder, which holds graph.nb. NPUSEAL_CPU does not need it. */
  const char *folder;
  /* Computes one frame, and returns 0 for success. It may be null if the graph has a table. */
  int (*cpu)(void *context, const void *input, void *output);
  void *context;
} npuseal_options;

typedef struct {
  uint64_t npu_frames, cpu_frames, failed_frames;
  uint64_t npu_starts;   /* 0 or 1 */
  npuseal_error failure; /* why the NPU is no longer used */
} npuseal_counters;

#endif
