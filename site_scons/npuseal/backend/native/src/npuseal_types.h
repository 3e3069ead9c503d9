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

typedef struct {
  uint32_t mode;
  /* The published folder, which holds graph.nb. NPUSEAL_CPU does not need it. */
  const char *folder;
  /* Computes one frame, and returns 0 for success. It may be null if the graph has a table. */
  int (*cpu)(void *context, const void *input, void *output);
  void *context;
} npuseal_options;


#endif

/* A guard of its own, as the header of a library from before handles has only the part above. */
#ifndef NPUSEAL_TYPES_2
#define NPUSEAL_TYPES_2

/* These numbers never change. A later release may add to them. */
typedef int32_t npuseal_status;
enum {
  NPUSEAL_OK = 0,
  /* The call was wrong. */
  NPUSEAL_BAD_OPTIONS = 1,
  NPUSEAL_NO_FOLDER = 2,
  NPUSEAL_NO_CALLBACK = 3,
  NPUSEAL_BAD_FRAME = 4,
  NPUSEAL_NOT_OPEN = 5,
  NPUSEAL_BUSY = 7,
  /* The application. */
  NPUSEAL_TOO_MANY = 20,
  NPUSEAL_NO_MEMORY = 21,
  NPUSEAL_CALLBACK_FAILED = 22,
  /* graph.nb. */
  NPUSEAL_PATH_TOO_LONG = 40,
  NPUSEAL_NO_NBG = 41,
  NPUSEAL_WRONG_NBG_SIZE = 42,
  NPUSEAL_WRONG_NBG_HASH = 43,
  /* The NPU and its driver. */
  NPUSEAL_NO_DEVICE = 60,
  NPUSEAL_DEVICE_REFUSED = 61,
  NPUSEAL_NO_GRAPH = 62,
  NPUSEAL_NBG_REFUSED = 63,
  NPUSEAL_INPUT_REFUSED = 64,
  NPUSEAL_RUN_FAILED = 65,
  NPUSEAL_NO_OUTPUT = 66,
  NPUSEAL_OVERRUN = 67
};

typedef struct {
  uint64_t npu_frames, cpu_frames, failed_frames;
  uint32_t npu_starts;    /* 0 or 1 */
  npuseal_status failure; /* why the NPU is no longer used */
} npuseal_stats;

enum { NPUSEAL_UINT8, NPUSEAL_INT8, NPUSEAL_INT16, NPUSEAL_INT32, NPUSEAL_FLOAT16, NPUSEAL_FLOAT32 };

/* real = (code - zero_point) * scale. A float has a scale of 1. */
typedef struct {
  const char *name;     /* UTF-8 */
  size_t offset, bytes; /* in the frame */
  uint32_t type, rank;
  uint32_t shape[6]; /* outermost first, as in NumPy */
  double scale;
  int32_t zero_point;
} npuseal_tensor;

#endif
