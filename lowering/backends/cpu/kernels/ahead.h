// What a product prefetches. A panel's results are too scattered for the processor to foresee, and
// its inputs come in bursts.
#pragma once

#include "caches.h"
#include "kernels.h"
#include "vec.h"

typedef struct {
  const float *c, *addend;  // of the next product, with this one's strides. Either may be null
  const char *memory;       // a run, which is asked for evenly during the arithmetic
  int64_t bytes;
} acc_ahead;

// For the product that starts at this pixel and output.
static inline acc_ahead acc_results_at(const acc_layer_job *l, int64_t pixel, int64_t column) {
  const int adds = l->residual.data && l->residual.data != l->output.data;
  return (acc_ahead){acc_row(&l->output, pixel) + column,
                     adds ? acc_row(&l->residual, pixel) + column : NULL};
}

// Whether the input is a dense matrix with a row for each output pixel.
static inline int acc_reads_in_order(const acc_layer_job *l) {
  const int64_t *strides = l->input.strides, line = l->x.size * l->channels;
  return l->z.size * l->z.kernel * l->y.kernel * l->x.kernel * l->y.stride * l->x.stride == 1 &&
         strides[3] == l->channels && (l->y.size == 1 || strides[2] == line) &&
         (l->batch == 1 || strides[0] == l->y.size * line);
}

INLINE void prefetch_tile(const float *first, int64_t row, int64_t stride, const int rows,
                          const int vectors) {
  if (!first) return;
  first += row * stride;
  UNROLL for (int r = 0; r < rows; r++, first += stride) {
    UNROLL for (int at = 0; at < vectors * LANES; at += LINE) {
      __builtin_prefetch(first + at, 0, 2);
    }
  }
}
