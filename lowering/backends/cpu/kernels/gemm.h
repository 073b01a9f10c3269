// The matrix product under every other kernel: some rows of A times one panel of B.
#pragma once

#include "ahead.h"

#define MAX_PANEL (TILE_VECTORS * LANES)

// c = clamp(a b + bias + addend)
//
// A row of A is `taps` runs of `depth` floats, each found through a pointer. That is how a
// convolution reads its input in place.
typedef struct {
  // Element k of run t of row r is a[t * a_stride + r][a_offset + k * a_step].
  const float *const *a;
  int64_t a_stride, a_offset, a_step;
  int64_t rows, taps, depth;
  const float *b;    // [taps * depth] rows of whole vectors
  int64_t b_stride;  // not 0
  float *c;
  int64_t c_stride, columns;   // 1 <= columns <= MAX_PANEL
  const float *bias, *addend;  // either may be null, and the addend may be c
  int64_t addend_stride;
  int clamps;
  float low, high;
  int is_cold;  // B is weights: they come from main memory, and what follows them is needed next
  acc_ahead ahead;  // its memory is wanted only if B is not cold
} acc_product;

void acc_multiply(const acc_product *product);

// Copy a matrix with any strides, times `scale`, into rows that zeros fill to whole vectors.
void acc_pack(const float *from, int64_t row_stride, int64_t column_stride, int64_t rows,
              int64_t columns, float scale, float *to, int64_t to_stride);

static inline void acc_point_at_rows(const float **table, const float *first, int64_t stride,
                                     int64_t rows) {
  for (int64_t row = 0; row < rows; row++) table[row] = first + row * stride;
}
