/* detect FOLDER < FRAME.rgb > BOXED.rgb: draws the boxes that the graph `yolo`, as published in FOLDER, finds.
 *
 * A frame is a camera's RGB bytes, in the graph's size. The boxes are also listed on standard error: left, top, right
 * and bottom, in the frame's pixels.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "npuseal_yolo.h"

#define LEAST_SCORE 0.25f
#define MOST_OVERLAP 0.45f

typedef struct {
  float score, left, top, right, bottom;
  size_t kind, index;
} box;

static uint8_t frame[NPUSEAL_YOLO_INPUT_BYTES], output[NPUSEAL_YOLO_OUTPUT_BYTES];
static const npuseal_tensor *x = &npuseal_yolo_inputs[0], *y = &npuseal_yolo_outputs[0];

static float least(float a, float b) { return a < b ? a : b; }
static float most(float a, float b) { return a > b ? a : b; }

/* YOLOv5 has a row for each box, with a score for any object at all. Later ones have a column. */
static int is_v5(void) { return y->shape[1] > y->shape[2]; }

static float value(size_t index, size_t field) {
  size_t place = is_v5() ? index * y->shape[2] + field : field * y->shape[2] + index;
  int16_t code = y->type == NPUSEAL_INT8 ? (int8_t)output[y->offset + place] : output[y->offset + place];
  if (y->type == NPUSEAL_INT16) memcpy(&code, output + y->offset + 2 * place, sizeof code);
  return (float)(code - y->zero_point) * (float)y->scale;
}

static size_t candidates(box *found, size_t count) {
  size_t fields = y->shape[is_v5() ? 2 : 1], first = is_v5() ? 5 : 4, kept = 0;
  int are_shares = 1; /* as some exporters give them */
  for (size_t i = 0; i < count; ++i) are_shares &= most(value(i, 0), value(i, 1)) <= 2;
  float wide = are_shares ? (float)x->shape[2] : 1, high = are_shares ? (float)x->shape[1] : 1;
  for (size_t i = 0; i < count; ++i) {
    size_t best = first;
    for (size_t field = first; field < fields; ++field) best = value(i, field) > value(i, best) ? field : best;
    float score = value(i, best) * (is_v5() ? value(i, 4) : 1), across = value(i, 2) / 2, down = value(i, 3) / 2;
    if (score < LEAST_SCORE) continue;
    found[kept++] = (box){score, (value(i, 0) - across) * wide, (value(i, 1) - down) * high,
                          (value(i, 0) + across) * wide, (value(i, 1) + down) * high, best - first, i};
  }
  return kept;
}

static int best_first(const void *first, const void *second) {
  const box *a = first, *b = second;
  return a->score > b->score || (a->score == b->score && a->index < b->index) ? -1 : 1;
}

static int is_same_object(const box *a, const box *b) {
  float shared = most(least(a->right, b->right) - most(a->left, b->left), 0) *
                 most(least(a->bottom, b->bottom) - most(a->top, b->top), 0);
  float both = (a->right - a->left) * (a->bottom - a->top) + (b->right - b->left) * (b->bottom - b->top);
  return a->kind == b->kind && shared > MOST_OVERLAP * (both - shared);
}

static void draw(const box *b) {
  int width = (int)x->shape[2], left = (int)most(b->left, 0), top = (int)most(b->top, 0);
  int right = (int)least(b->right, (float)width - 1), bottom = (int)least(b->bottom, (float)x->shape[1] - 1);
  for (int row = top; row <= bottom; ++row) {
    for (int column = left; column <= right; ++column) {
      int is_edge = row == top || row == bottom || column == left || column == right;
      if (is_edge) memcpy(frame + 3 * (row * width + column), "\xff\0\0", 3);
    }
  }
}

int main(int count, char **arguments) {
  if (count != 2 || fread(frame, sizeof frame, 1, stdin) != 1) {
    fprintf(stderr, "usage: detect FOLDER < FRAME.rgb > BOXED.rgb, with a frame of %zu bytes\n", sizeof frame);
    return 2;
  }
  npuseal_options options = {.folder = arguments[1], .mode = NPUSEAL_STRICT};
  npuseal_yolo_handle *yolo;
  npuseal_status status = npuseal_yolo_create(&options, &yolo);
  if (status == NPUSEAL_OK) status = npuseal_yolo_infer(yolo, frame, sizeof frame, output, sizeof output);
  npuseal_yolo_destroy(yolo);
  size_t boxes = y->shape[is_v5() ? 1 : 2], kept = 0;
  box *found = status == NPUSEAL_OK ? calloc(boxes, sizeof *found) : NULL;
  if (!found) {
    fprintf(stderr, "detect: %s\n", status == NPUSEAL_OK ? "out of memory" : npuseal_yolo_message(status));
    return 1;
  }

  qsort(found, boxes = candidates(found, boxes), sizeof *found, best_first);
  for (const box *each = found; each < found + boxes; ++each) {
    int is_new = 1;
    for (size_t i = 0; i < kept; ++i) is_new &= !is_same_object(each, &found[i]);
    if (!is_new) continue;
    fprintf(stderr, "class %zu, score %.2f, box %.0f %.0f %.0f %.0f\n", each->kind, each->score, each->left, each->top,
            each->right, each->bottom);
    draw(each);
    found[kept++] = *each;
  }
  free(found);
  return fwrite(frame, sizeof frame, 1, stdout) != 1;
}
