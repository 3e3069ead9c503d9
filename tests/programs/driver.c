// A small libOpenVX that loads an NBG of version 0x1000f through /dev/galcore. FAULT chooses what it gets wrong.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { NONE, CRASHES, HANGS, REFUSES, DROPS_OFFSETS, FLIPS_A_WEIGHT, SKIPS_AN_OPERATION, FREES_WEIGHTS, CUTS_THE_INPUT,
       READS_ELSEWHERE, LEAVES_SRAM, SHARES_MEMORY };
#if PATCH == 8
enum { SIZE = 424, PAYLOAD = 32, CUSTOMER = 124, VIP = 148, AXI = 200, NODE = 64, ADDRESS = 40, POINTER = 48, COMMIT = 80 };
#else
enum { SIZE = 376, PAYLOAD = 48, CUSTOMER = 140, VIP = 168, AXI = 232, NODE = 84, ADDRESS = 56, POINTER = 64, COMMIT = 104 };
#endif

typedef struct { char *bytes; uint32_t address, node, size; } Memory;
static int device;
static char block[SIZE], commands[1 << 16];
static uint32_t *nbg, customer, vip, axi;
static Memory *tensors[8];
#define AT(type, offset) (*(type *)(block + (offset)))

static void call(uint32_t command) {
  uint64_t buffers[] = {(uintptr_t)block, SIZE, (uintptr_t)block, SIZE};
  AT(uint32_t, 0) = command;
  ioctl(device, 30000, buffers);
}

static Memory *allocate(uint32_t size, const void *content) {
  Memory *memory = malloc(sizeof *memory);
  AT(uint64_t, PAYLOAD) = size, call(6);
  AT(uint32_t, PAYLOAD) = memory->node = AT(uint32_t, NODE), call(9);
  memory->bytes = AT(char *, POINTER), memory->address = AT(uint32_t, ADDRESS), memory->size = size;
  if (content) memcpy(memory->bytes, content, size);
  return memory;
}

static uint32_t *section(int slot) { return (uint32_t *)((char *)nbg + nbg[92 + 2 * slot]); }

void *vxCreateContext(void) {
  device = open("/dev/galcore", O_RDWR);
  call(1);
  if (AT(uint32_t, PAYLOAD + 8) != PATCH || AT(uint32_t, PAYLOAD + 12) != 1234) return 0;
  call(2), customer = AT(uint32_t, CUSTOMER);
  call(3), vip = AT(uint32_t, VIP), axi = AT(uint32_t, AXI) + (FAULT == LEAVES_SRAM) * 0x100000;
  return block;
}

void *vxImportKernelFromURL(void *context, const char *kind, uint32_t *file) {
  if (FAULT == CRASHES) *(volatile int *)0 = 0;
  while (FAULT == HANGS) pause();
  if (FAULT == REFUSES || file[1] != 0x1000f || file[2] != customer) return fputs("cannot load it\n", stderr), (void *)0;
  return nbg = file;
}

void *vxCreateTensor2(void *context, struct { uint32_t rank, *sizes; } *shape) {
  uint32_t size = 1;
  for (uint32_t axis = 0; axis < shape->rank; ++axis) size *= shape->sizes[axis];
  return allocate(size, memset(malloc(size), 0x60, size));  // TIM-VX fills a tensor with its zero point
}

int vxSetParameterByIndex(void *node, uint32_t index, Memory *tensor) { return tensors[index] = tensor, 0; }

int vxCopyTensorPatch(Memory *tensor, size_t rank, void *start, void *end, void *strides, void *data, int usage) {
  if (usage == 0x11002) return memcpy(tensor->bytes, data, tensor->size - (FAULT == CUTS_THE_INPUT)), 0;
  return memcpy(data, tensor->bytes + (FAULT == READS_ELSEWHERE), tensor->size), 0;
}

int vxProcessGraph(void *graph) {
  Memory *blocks = allocate(nbg[93 + 2 * 6], section(6)), *pool = allocate(nbg[87] + 1, 0);
  uint32_t *table = section(5), size = 0;
  blocks->bytes[0] ^= FAULT == FLIPS_A_WEIGHT;
  for (uint32_t *op = section(4) + 6; op < section(4) + 6 * (nbg[20] - (FAULT == SKIPS_AN_OPERATION)); op += 6) {
    Memory *command = allocate(128, section(op[0] == 2 ? 7 : 8) + 32 * op[1]);
    char *states = memcpy(commands + size, blocks->bytes + table[2 * op[3]], table[2 * op[3] + 1]);
    size += table[2 * op[3] + 1];
    for (uint32_t *patch = section(10) + 7 * op[4]; patch < section(10) + 7 * (op[4] + op[5]); patch += 7) {
      uint32_t *word = (uint32_t *)((patch[0] ? command->bytes : states) + patch[1]), source = patch[2], base = vip;
      if (source == 0) { *word |= command->address; continue; }
      if (source <= 2) base = tensors[patch[3] + (source == 2) * nbg[21]]->address;
      if (source == 3 || source == 4) base = source == 4 ? axi : FAULT == SHARES_MEMORY ? blocks->address : pool->address;
      if (source >= 5 && source <= 7) base = blocks->address + table[2 * patch[3]];
      if (FAULT == DROPS_OFFSETS) *word = 0;
      *word = patch[5] ? (*word & 0xfc000000) | (base + (*word & 0x3ffffff)) >> 6 : base + *word;
    }
  }
  if (FAULT == FREES_WEIGHTS) AT(uint32_t, PAYLOAD) = blocks->node, call(8);
  AT(char *, COMMIT) = commands, AT(uint32_t, COMMIT + 8) = 0, AT(uint32_t, COMMIT + 12) = size, call(18);
  AT(uint32_t, PAYLOAD) = 3, call(20);
  return 0;
}

void *vxCreateGraph(void *context) { return context; }
void *vxCreateGenericNode(void *graph) { return graph; }
#define NOTHING(name) int name(void *reference) { return 0; }
NOTHING(vxGetStatus) NOTHING(vxVerifyGraph) NOTHING(vxReleaseTensor) NOTHING(vxReleaseNode) NOTHING(vxReleaseKernel)
NOTHING(vxReleaseGraph) NOTHING(vxReleaseContext)
