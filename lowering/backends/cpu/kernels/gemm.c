// The register-tiled product. A tile is up to TILE_ROWS rows by TILE_VECTORS vectors.
//
// The weights are taken in slices that stay in cache while every row passes over them. Meanwhile
// the next slice is prefetched, since at small batch sizes weights arrive from main memory.
#include "gemm.h"

#ifndef SLICE_BYTES
#define SLICE_BYTES (128 * 1024)
#endif
#define ROW_BYTES (PANEL * (int64_t)sizeof(float))

typedef struct {
  const float *const *a;
  int64_t a_offset, a_stride, taps, depth;
  const float *b;
  float *c;
  int64_t c_stride, columns;
  int accumulate;  // add to what an earlier slice left in c
  const float *bias, *residual;
  int clamp;
  float low, high;
  const char *prefetch;
  int64_t prefetch_step;
} tile;

INLINE void multiply_tile(const tile *t, const int rows, const int vectors) {
  vec sum[TILE_ROWS][TILE_VECTORS];
  const int64_t last = t->columns - (vectors - 1) * LANES;  // columns in the last vector
  const int64_t c_stride = t->c_stride;
  UNROLL for (int v = 0; v < vectors; v++) {
    const vec start = t->bias ? vec_load(t->bias + v * LANES) : (vec){0};
    UNROLL for (int r = 0; r < rows; r++) sum[r][v] = start;
  }
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
    __builtin_prefetch(t->c + r * c_stride + v * LANES, 1);
    if (t->residual) __builtin_prefetch(t->residual + r * c_stride + v * LANES);
  }

  const float *b = t->b;
  const char *prefetch = t->prefetch;
  const int64_t depth = t->depth, prefetch_step = t->prefetch_step;
  for (int64_t tap = 0; tap < t->taps; tap++) {
    const float *a[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) a[r] = t->a[tap * t->a_stride + r] + t->a_offset;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++, b += PANEL) {
      vec weights[TILE_VECTORS];
      UNROLL for (int v = 0; v < vectors; v++) weights[v] = vec_load(b + v * LANES);
      __builtin_prefetch(prefetch, 0, 2);
      prefetch += prefetch_step;
      UNROLL for (int r = 0; r < rows; r++) {
        const vec x = vec_splat(a[r][k]);
        UNROLL for (int v = 0; v < vectors; v++) sum[r][v] += x * weights[v];
      }
    }
  }

  float *const c = t->c;
  const float *const residual = t->residual;
  const int accumulate = t->accumulate, clamp = t->clamp;
  const vec low = vec_splat(t->low), high = vec_splat(t->high);
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++) {
    const int64_t at = r * c_stride + v * LANES, count = v == vectors - 1 ? last : LANES;
    vec result = sum[r][v];
    if (accumulate) result += vec_load_some(c + at, count);
    if (residual) result += vec_load_some(residual + at, count);
    vec_store_some(c + at, clamp ? vec_clamp(result, low, high) : result, count);
  }
}

// One function for each tile shape, so that its sums live in registers.
#define DEFINE(rows, vectors) \
  static void tile_##rows##x##vectors(const tile *t) { multiply_tile(t, rows, vectors); }
#define NAME(rows, vectors) tile_##rows##x##vectors,
#define HEIGHTS(X, vectors) \
  X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#if TILE_VECTORS == 4
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2) HEIGHTS(X, 3) HEIGHTS(X, 4)
#else
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2)
#endif
_Static_assert(TILE_ROWS == 6, "HEIGHTS lists every tile height");
SHAPES(DEFINE)
static void (*const TILES[TILE_VECTORS * TILE_ROWS])(const tile *) = {SHAPES(NAME)};

// Pass every row over one slice of the weights, in tiles of nearly equal height.
static void multiply_slice(const acc_product *p, tile t) {
  const int64_t count = acc_ceildiv(p->rows, TILE_ROWS), steps = t.taps * t.depth;
  const int64_t height = p->rows / count, taller = p->rows % count;
  const int64_t vectors = acc_ceildiv(p->columns, LANES);
  t.prefetch = (const char *)(t.b + steps * PANEL);
  t.prefetch_step = acc_min(acc_ceildiv(ROW_BYTES, count), 64);
  for (int64_t i = 0; i < count; i++) {
    const int64_t rows = height + (i < taller);
    TILES[(vectors - 1) * TILE_ROWS + rows - 1](&t);
    t.a += rows;
    t.c += rows * t.c_stride;
    if (t.residual) t.residual += rows * t.c_stride;
    t.prefetch += steps * t.prefetch_step;
  }
}

void acc_multiply(const acc_product *p) {
  // A slice is some whole taps, or a part of one.
  const int64_t most = SLICE_BYTES / ROW_BYTES;
  const int64_t depth = p->depth <= most ? p->depth : acc_ceildiv(p->depth, acc_ceildiv(p->depth, most));
  const int64_t taps = p->depth <= most ? most / p->depth : 1;
  for (int64_t tap = 0; tap < p->taps; tap += taps) {
    for (int64_t k = 0; k < p->depth; k += depth) {
      tile t = {
          .a = p->a + tap * p->rows,
          .a_offset = p->a_offset + k,
          .a_stride = p->rows,
          .taps = acc_min(taps, p->taps - tap),
          .depth = acc_min(depth, p->depth - k),
          .b = p->b + (tap * p->depth + k) * PANEL,
          .c = p->c,
          .c_stride = p->c_stride,
          .columns = p->columns,
          .accumulate = tap > 0 || k > 0,
      };
      if (p->epilogue && tap + t.taps == p->taps && k + t.depth == p->depth) {
        t.bias = p->epilogue->bias;
        t.residual = p->epilogue->residual;
        t.clamp = 1;
        t.low = p->epilogue->low;
        t.high = p->epilogue->high;
      }
      multiply_slice(p, t);
    }
  }
}
