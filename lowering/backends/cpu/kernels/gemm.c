// The register-tiled product. A tile is some rows by up to TILE_VECTORS vectors.
//
// B is taken in slices that stay in cache while every row passes over them. Meanwhile the next
// slice is prefetched, since at small batch sizes weights arrive from main memory.
#include "gemm.h"

#include "caches.h"

// A slice takes this share of a core's cache. On Zen 5, from half of that to one and a half times
// is within 2%, and a quarter costs BERT 5%. On Zen 3, twice as much costs deep layers up to 7%.
#define SLICES_IN_A_CACHE 8
#define MOST_SLICE_BYTES (192 << 10)
#define JUST_AHEAD 2048  // bytes
#define MAX_ROWS 8       // each takes a general register

// The sums take three quarters of the vector registers.
static inline int64_t most_rows(int64_t vectors) { return vectors == TILE_VECTORS ? 6 : MAX_ROWS; }

typedef struct {
  const char *next;
  int64_t step;  // in bytes, for each row of B
} prefetcher;

INLINE void add_products(const acc_product *p, int64_t row, prefetcher *ahead, const int rows,
                         const int vectors, vec sum[MAX_ROWS][TILE_VECTORS]) {
  const float *b = p->b;
  const char *next = ahead->next;
  const int64_t a_step = p->a_step, b_stride = p->b_stride, step = ahead->step;
  for (int64_t tap = 0; tap < p->taps; tap++) {
    const float *a[MAX_ROWS];
    UNROLL for (int r = 0; r < rows; r++) a[r] = p->a[tap * p->a_stride + row + r];
    const float *const end = b + p->depth * b_stride;
    int64_t k = p->a_offset;
    do {
      vec weights[TILE_VECTORS];
      UNROLL for (int v = 0; v < vectors; v++) weights[v] = vec_load(b + v * LANES);
      __builtin_prefetch(next, 0, 2);
      UNROLL for (int r = 0; r < rows; r++) {
        const vec x = vec_splat(a[r][k]);
        UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = vec_fma(x, weights[v], sum[r][v]);
      }
      k += a_step, b += b_stride, next += step;
    } while (b != end);
  }
  ahead->next = next;
}

INLINE void multiply_tile(const acc_product *p, int64_t row, prefetcher *ahead, const int rows,
                          const int vectors) {
  vec sum[MAX_ROWS][TILE_VECTORS];
  prefetch_tile(p->ahead.c, row, p->c_stride, rows, vectors);
  prefetch_tile(p->ahead.addend, row, p->addend_stride, rows, vectors);
  const int64_t last = p->columns - (vectors - 1) * LANES;
  UNROLL for (int v = 0; v < vectors; v++) {
    const int64_t count = v == vectors - 1 ? last : LANES;
    const vec start = p->bias ? vec_load_some(p->bias + v * LANES, count) : (vec){0};
    UNROLL for (int r = 0; r < rows; r++) sum[r][v] = start;
  }
  add_products(p, row, ahead, rows, vectors, sum);

  if (p->addend) {
    const int64_t stride = p->addend_stride;
    const float *addend = p->addend + row * stride;
    UNROLL for (int r = 0; r < rows; r++, addend += stride) {
      UNROLL for (int v = 0; v < vectors - 1; v++) sum[r][v] += vec_load(addend + v * LANES);
      sum[r][vectors - 1] += vec_load_some(addend + (vectors - 1) * LANES, last);
    }
  }
  if (p->clamps) {
    const vec low = vec_splat(p->low), high = vec_splat(p->high);
    UNROLL for (int r = 0; r < rows; r++) {
      UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = vec_clamp(sum[r][v], low, high);
    }
  }
  const int64_t stride = p->c_stride;
  float *c = p->c + row * stride;
  UNROLL for (int r = 0; r < rows; r++, c += stride) {
    UNROLL for (int v = 0; v < vectors - 1; v++) vec_store(c + v * LANES, sum[r][v]);
    vec_store_some(c + (vectors - 1) * LANES, sum[r][vectors - 1], last);
  }
}

// One function for each shape of tile, so that its sums live in registers.
#define DEFINE(rows, vectors)                                                                    \
  static void tiles_##rows##x##vectors(const acc_product *p, acc_range all, prefetcher *ahead) { \
    for (int64_t row = all.begin; row < all.end; row += rows) {                                  \
      multiply_tile(p, row, ahead, rows, vectors);                                               \
    }                                                                                            \
  }
#define ENTRY(rows, vectors) [vectors - 1][rows - 1] = tiles_##rows##x##vectors,
#define UP_TO_6(X, vectors) \
  X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors) X(5, vectors) X(6, vectors)
#define UP_TO_8(X, vectors) UP_TO_6(X, vectors) X(7, vectors) X(8, vectors)
#if TILE_VECTORS == 4
#define SHAPES(X) UP_TO_8(X, 1) UP_TO_8(X, 2) UP_TO_8(X, 3) UP_TO_6(X, 4)
#else
#define SHAPES(X) UP_TO_8(X, 1) UP_TO_6(X, 2)
#endif
SHAPES(DEFINE)
typedef void tiles(const acc_product *, acc_range, prefetcher *);
static tiles *const TILES[TILE_VECTORS][MAX_ROWS] = {SHAPES(ENTRY)};

// Pass every row over one slice of B, in tiles of nearly equal height.
static void multiply_slice(const acc_product *p) {
  const int64_t vectors = acc_ceildiv(p->columns, LANES);
  const uint32_t count = acc_ceildiv(p->rows, most_rows(vectors));
  const uint32_t height = (uint32_t)p->rows / count,
                 taller = (p->rows - height * count) * (height + 1);
  prefetcher ahead = {(const char *)p->b};
  if (p->is_cold && count == 1) {  // there is no arithmetic to hide a whole slice behind
    ahead = (prefetcher){ahead.next + JUST_AHEAD, p->b_stride * sizeof(float)};
  } else if (p->is_cold) {
    ahead.next = (const char *)(p->b + p->taps * p->depth * p->b_stride);
    ahead.step = acc_min(acc_ceildiv(p->b_stride * sizeof(float), count), LINE * sizeof(float));
  } else if (p->ahead.bytes) {
    ahead.next = p->ahead.memory;
    ahead.step = acc_min(acc_ceildiv(p->ahead.bytes, count * p->taps * p->depth), LINE_BYTES);
  }
  if (taller) TILES[vectors - 1][height](p, (acc_range){0, taller}, &ahead);
  TILES[vectors - 1][height - 1](p, (acc_range){taller, p->rows}, &ahead);
}

void acc_multiply(const acc_product *p) {
  const int64_t most =
      acc_min(acc_core_cache() / SLICES_IN_A_CACHE, MOST_SLICE_BYTES) / sizeof(float[MAX_PANEL]);
  if (p->rows == 0) return;
  if (p->depth == 0) {  // a tile takes each tap to have some depth
    acc_product nothing = *p;
    nothing.taps = 0;
    return multiply_slice(&nothing);
  }
  if (p->taps * p->depth <= most) return multiply_slice(p);

  // A slice is some whole taps, or a part of one.
  const int64_t depth = acc_ceildiv(p->depth, acc_ceildiv(p->depth, most)),
                taps = most / p->depth ?: 1;
  acc_product slice = *p;
  for (int64_t tap = 0; tap < p->taps; tap += taps) {
    for (int64_t k = 0; k < p->depth; k += depth) {
      slice.a = p->a + tap * p->a_stride;
      slice.a_offset = p->a_offset + k * p->a_step;
      slice.taps = acc_min(taps, p->taps - tap);
      slice.depth = acc_min(depth, p->depth - k);
      slice.b = p->b + (tap * p->depth + k) * p->b_stride;
      slice.clamps = p->clamps && tap + slice.taps == p->taps && k + slice.depth == p->depth;
      multiply_slice(&slice);
      slice.bias = NULL, slice.addend = p->c, slice.addend_stride = p->c_stride;
    }
  }
}

static void pack_transposed(const float *from, int64_t column_stride, int64_t rows, int64_t columns,
                            float scale, float *to, int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += LANES) {
    vec block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
      block[i] = i < columns ? vec_load_some(from + i * column_stride + row, rows - row) : (vec){0};
    }
    vec_transpose(block);
    UNROLL for (int i = 0; i < LANES; i++) {
      if (row + i < rows) vec_store(to + (row + i) * to_stride, block[i] * scale);
    }
  }
}

void acc_pack(const float *from, int64_t row_stride, int64_t column_stride, int64_t rows,
              int64_t columns, float scale, float *to, int64_t to_stride) {
  for (int64_t column = 0; column < columns; column += LANES) {
    const float *first = from + column * column_stride;
    const int64_t count = acc_min(columns - column, LANES);
    if (row_stride == 1 && column_stride != 1) {
      pack_transposed(first, column_stride, rows, count, scale, to + column, to_stride);
      continue;
    }
    for (int64_t row = 0; row < rows; row++, first += row_stride) {
      vec v = {0};
      if (column_stride == 1) {
        v = vec_load_some(first, count);
      } else {
        for (int lane = 0; lane < count; lane++) v[lane] = first[lane * column_stride];
      }
      vec_store(to + row * to_stride + column, v * scale);
    }
  }
}
