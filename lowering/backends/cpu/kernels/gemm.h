// The matrix product under every convolution: some rows of A times one panel of packed weights.
#pragma once

#include "kernels.h"
#include "vec.h"

// A row of A is `taps` runs of `depth` floats, each found through a pointer. That is how a
// convolution reads its input in place: run t of row r starts at a[t * rows + r] + a_offset.
typedef struct {
  const float *const *a;
  int64_t a_offset, rows, taps, depth;
  const float *b;  // [taps][depth][PANEL]; whatever follows it in memory is prefetched
  float *c;
  int64_t c_stride, columns;     // 1 <= columns <= PANEL
  const acc_epilogue *epilogue;  // may be null; its pointers are at this panel's first element
} acc_product;

void acc_multiply(const acc_product *product);
