// The register-tiled product of words. A tile keeps its sums for the whole depth, so that integers
// are rounded once.
#include "narrow.h"

#define JUST_AHEAD 2048  // bytes
#define LINE_BYTES 64
#define LOW_ROWS 4  // a tile of so few waits for memory, and has time to spare

enum { BF16, INT8, INT4, KINDS };

typedef struct {
  const char *next;
  int64_t step;  // in bytes, for each row of B
} prefetcher;

INLINE void add_products(const acc_narrow_product *p, int64_t row, prefetcher *ahead,
                         const int kind, const int rows, const int vectors,
                         vec_bits sum[TILE_ROWS][TILE_VECTORS]) {
  const word *a[TILE_ROWS], *b = p->b;
  UNROLL for (int r = 0; r < rows; r++) a[r] = p->a[row + r];
  const char *next = ahead->next;
  const int64_t panel = p->panel, step = ahead->step;
  const int asked = rows <= LOW_ROWS ? vectors * sizeof(vec) : 1;  // bytes to prefetch
  for (int64_t left = p->y_taps * p->x_taps, x = 0, start = 0; left; left--) {
    int64_t k = start + x * p->x_step;
    if (++x == p->x_taps) x = 0, start += p->y_step;
    const int64_t end = k + p->depth;
    do {
      vec_bits weights[TILE_VECTORS];
      UNROLL for (int v = 0; v < vectors; v++) weights[v] = words_load(b + v * LANES);
      UNROLL for (int at = 0; at < asked; at += LINE_BYTES) __builtin_prefetch(next + at, 0, 2);
      UNROLL for (int r = 0; r < rows; r++) {
        const vec_bits x = words_splat(a[r][k]);
        UNROLL for (int v = 0; v < vectors; v++) {
          sum[r][v] = (kind == BF16 ? dot_bf16 : dot_int8)(sum[r][v], x, weights[v]);
        }
      }
      b += panel, next += step;
    } while (++k != end);
  }
  ahead->next = next;
}

typedef struct {
  vec_half_bits step;
  vec_bytes base;
} group;

INLINE group group_at(const word *from) {
  half_a_lane stored;
  memcpy(&stored, from, sizeof stored);
  const vec_bits both = __builtin_convertvector(stored, vec_bits);
  return (group){(vec_half_bits)((both & 0xff) * 0x10001), (vec_bytes)((both >> 8) * 0x1010101)};
}

// A nibble times the step fits a byte, so two are multiplied at once.
INLINE vec_bits int8_of(group g, vec_bits nibbles) {
  return (vec_bits)((vec_bytes)((vec_half_bits)(nibbles & 0x0f0f0f0f) * g.step) + g.base);
}

// For a linear layer, which has one tap.
INLINE void add_int4_products(const acc_narrow_product *p, int64_t row, const int rows,
                              const int vectors, vec_bits sum[TILE_ROWS][TILE_VECTORS]) {
  const word *a[TILE_ROWS], *b = p->b;
  UNROLL for (int r = 0; r < rows; r++) a[r] = p->a[row + r];
  const int64_t panel = p->panel, depth = p->depth;
  for (int64_t k = 0; k < depth;) {
    group groups[TILE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) {
      __builtin_prefetch((const char *)(b + v * LANES / 2) + JUST_AHEAD, 0, 2);
      groups[v] = group_at(b + v * LANES / 2);
    }
    b += panel / 2;
    for (const int64_t end = k + GROUP / 4; k < end; k += 2, b += panel) {
      UNROLL for (int v = 0; v < vectors; v++) {
        __builtin_prefetch((const char *)(b + v * LANES) + JUST_AHEAD, 0, 2);
        const vec_bits both = words_load(b + v * LANES);
        const vec_bits low = int8_of(groups[v], both), high = int8_of(groups[v], both >> 4);
        UNROLL for (int r = 0; r < rows; r++) {
          sum[r][v] = dot_int8(sum[r][v], words_splat(a[r][k]), low);
          sum[r][v] = dot_int8(sum[r][v], words_splat(a[r][k + 1]), high);
        }
      }
    }
  }
}

static void expand_int4(const word *from, int64_t depth, int64_t panel, word *to) {
  for (int64_t k = 0; k < depth; k += GROUP / 4, from += panel / 2 + GROUP / 8 * panel) {
    for (int64_t column = 0; column < panel; column += LANES) {
      const group g = group_at(from + column / 2);
      UNROLL for (int i = 0; i < GROUP / 4; i++) {
        const vec_bits both = words_load(from + panel / 2 + i / 2 * panel + column);
        words_store(to + (k + i) * panel + column, int8_of(g, both >> i % 2 * 4));
      }
    }
  }
}

INLINE void multiply_tile(const acc_narrow_product *p, int64_t row, prefetcher *ahead,
                          const int kind, const int rows, const int vectors) {
  const int is_scaled = kind != BF16;
  vec_bits sum[TILE_ROWS][TILE_VECTORS];
  UNROLL for (int v = 0; v < vectors; v++) {
    const vec_bits total = is_scaled ? words_load(p->header + p->panel + v * LANES) : (vec_bits){0};
    UNROLL for (int r = 0; r < rows; r++) {
      sum[r][v] = is_scaled ? total * (uint32_t)-p->scalings[row + r].zero : total;
    }
  }
  if (kind == INT4) {
    add_int4_products(p, row, rows, vectors, sum);
  } else {
    add_products(p, row, ahead, kind, rows, vectors, sum);
  }

  const acc_narrow_product own = *p;  // which the stores cannot change
  const vec low = vec_splat(own.low), high = vec_splat(own.high);
  UNROLL for (int v = 0; v < vectors; v++) {
    const int64_t column = v * LANES, count = v == vectors - 1 ? own.columns - column : LANES;
    const vec bias = own.bias ? vec_load_some(own.bias + column, count) : (vec){0};
    const vec scale = is_scaled ? (vec)words_load(own.header + column) : (vec){0};
    UNROLL for (int r = 0; r < rows; r++) {
      vec y = (vec)sum[r][v] + bias;
      if (is_scaled) {
        y = __builtin_convertvector((vec_int)sum[r][v], vec) * scale;
        y = vec_fma(y, vec_splat(own.scalings[row + r].scale), bias);
      }
      if (own.addend)
        y += vec_load_some(own.addend + (row + r) * own.addend_stride + column, count);
      vec_store_some(own.c + (row + r) * own.c_stride + column, vec_clamp(y, low, high), count);
    }
  }
}

// One function for each shape of tile, so that its sums live in registers.
#define DEFINE(kind, rows, vectors)                                                         \
  static void tiles_##kind##_##rows##x##vectors(const acc_narrow_product *p, acc_range all, \
                                                prefetcher *ahead) {                        \
    for (int64_t row = all.begin; row < all.end; row += rows) {                             \
      multiply_tile(p, row, ahead, kind, rows, vectors);                                    \
    }                                                                                       \
  }
#define ENTRY(kind, rows, vectors) \
  [kind][vectors - 1][rows - 1] = tiles_##kind##_##rows##x##vectors,
#if TILE_VECTORS == 4
#define WIDTHS(X, kind, rows) X(kind, rows, 1) X(kind, rows, 2) X(kind, rows, 3) X(kind, rows, 4)
#else
#define WIDTHS(X, kind, rows) X(kind, rows, 1) X(kind, rows, 2)
#endif
#define HIGH(X, rows) WIDTHS(X, BF16, rows) WIDTHS(X, INT8, rows)
#define LOW(X, rows) HIGH(X, rows) WIDTHS(X, INT4, rows)
#if TILE_ROWS == LOW_ROWS
#define SHAPES(X) LOW(X, 1) LOW(X, 2) LOW(X, 3) LOW(X, 4)
#else
#define SHAPES(X) LOW(X, 1) LOW(X, 2) LOW(X, 3) LOW(X, 4) HIGH(X, 5) HIGH(X, 6)
#endif
SHAPES(DEFINE)
typedef void tiles(const acc_narrow_product *, acc_range, prefetcher *);
static tiles *const TILES[KINDS][TILE_VECTORS][TILE_ROWS] = {SHAPES(ENTRY)};

// Pass every row over the panel, in tiles of nearly equal height.
static void multiply(const acc_narrow_product *p, int kind) {
  tiles *const *by_height = TILES[kind][acc_ceildiv(p->columns, LANES) - 1];
  const int64_t count = acc_ceildiv(p->rows, TILE_ROWS), height = p->rows / count;
  const int64_t taller = (p->rows - height * count) * (height + 1);
  const int64_t steps = count * p->y_taps * p->x_taps * p->depth;
  prefetcher ahead = {p->cold, acc_min(acc_ceildiv(p->cold_bytes, steps), LINE_BYTES)};
  if (count == 1 && p->cold == (const char *)(p->b + steps * p->panel)) {
    // There is no arithmetic to hide a whole panel behind.
    ahead = (prefetcher){(const char *)p->b + JUST_AHEAD, p->panel * sizeof(word)};
  }
  if (taller) by_height[height](p, (acc_range){0, taller}, &ahead);
  by_height[height - 1](p, (acc_range){taller, p->rows}, &ahead);
}

void acc_multiply_bf16(const acc_narrow_product *p) { multiply(p, BF16); }
void acc_multiply_int8(const acc_narrow_product *p) { multiply(p, INT8); }

// Several tiles share the work of unpacking the weights.
void acc_multiply_int4(const acc_narrow_product *p) {
  if (p->rows <= LOW_ROWS) return multiply(p, INT4);
  acc_narrow_product as_int8 = *p;
  expand_int4(p->b, p->depth, p->panel, p->expanded);
  as_int8.b = p->expanded;
  multiply(&as_int8, INT8);
}
