// The register-tiled product of codes. A tile keeps its sums for the whole depth, so that integers
// are rounded once.
#include "conv_dots.h"

#define TILE_ROWS 6
#define INT8_ROWS (INT8_WORDS == 2 ? 4 : TILE_ROWS)  // twice the weights take registers

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define EACH_WORD UNROLL for (int i = 0; i < words; i++)

typedef struct {
  const char *next;
  int64_t step;  // in bytes, for each step of depth
} prefetcher;

typedef vec_bits sums[TILE_ROWS][TILE_VECTORS];

// So many lines may be asked for at each step: half of those that it reads.
static inline int asks_for(int vectors) { return acc_ceildiv(vectors * sizeof(vec), LINE_BYTES); }

INLINE vec_bits words_at(const char *from) {
  vec_bits v;
  memcpy(&v, from, sizeof v);
  return v;
}

INLINE vec_bits word_in_each_lane(const char *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return word + (vec_bits){0};
}

INLINE void add_step(const char *const *a, int64_t k, const char *b, int64_t b_stride,
                     const code_format format, const int rows, const int vectors, sums sum) {
  const int words = format == INT8 ? INT8_WORDS : 1;
  UNROLL for (int first = 0; first < STEP / WORD; first += words) {
    vec_bits w[TILE_VECTORS][INT8_WORDS], x[INT8_WORDS];
    EACH_VECTOR EACH_WORD {
      w[v][i] = words_at(b + (first + i) * b_stride + v * sizeof(vec));
      // With 16 registers, the last of four is read again for each row, or a sum would be spilled.
      if (i + v < 2 || TILE_VECTORS > 2) KEEP_IN_A_REGISTER(w[v][i]);
    }
    EACH_ROW {
      EACH_WORD x[i] = word_in_each_lane(a[r] + k + (first + i) * WORD);
      EACH_VECTOR {
        sum[r][v] = format == INT8    ? dot_int8(sum[r][v], x, w[v])
                    : format == INT16 ? dot_int16(sum[r][v], *x, *w[v])
                                      : dot_bf16(sum[r][v], *x, *w[v]);
      }
    }
  }
}

// What a product's tiles have in common, where their stores cannot change it.
typedef struct {
  prefetcher ahead;
  int64_t b_stride, runs;
  int64_t last;  // the columns in the last vector
  vec bias[TILE_VECTORS];
} common;

#define LANES_OF(v) (v == vectors - 1 ? s->last : LANES)

INLINE void add_products(const code_product *p, common *s, int64_t row, const code_format format,
                         const int rows, const int vectors, sums sum) {
  const char *a[TILE_ROWS], *b = p->b + header_rows(format) * s->b_stride;
  EACH_ROW a[r] = p->a[row + r];
  for (int64_t k = p->offset, left = s->runs, x = p->x_taps;;) {
    const int64_t end = k + p->depth;
    do {
      UNROLL for (int i = 0; i < asks_for(vectors); i++) {
        __builtin_prefetch(s->ahead.next + i * LINE_BYTES, 0, 2);
      }
      add_step(a, k, b, s->b_stride, format, rows, vectors, sum);
      b += STEP / WORD * s->b_stride, s->ahead.next += s->ahead.step;
    } while ((k += STEP) != end);
    if (__builtin_expect(--left == 0, 1)) return;
    k += p->x_step - p->depth;
    if (--x == 0) x = p->x_taps, k += p->y_step - x * p->x_step;
  }
}

typedef enum { BARE, CLAMPED, ADDED } finish;

INLINE void finish_tile(const code_product *p, const common *s, int64_t row,
                        const code_format format, const finish how, const int rows,
                        const int vectors, sums sum) {
  const int64_t c_stride = p->c_stride, addend_stride = how == ADDED ? p->addend_stride : 0;
  const int64_t scales_step = p->scales_step;
  const float *scale = p->scales + row * scales_step;
  const float *addend = how == ADDED ? p->addend + row * addend_stride : NULL;
  const vec low = vec_splat(how == BARE ? 0 : p->low), high = vec_splat(how == BARE ? 0 : p->high);
  const char *scales = p->b;
  float *c = p->c + row * c_stride;
  EACH_ROW {
    const float row_scale = format == BF16 ? 1 : scale[r * scales_step];
    EACH_VECTOR {
      vec y = (vec)sum[r][v];
      if (format != BF16) {
        y = ints_to_floats((vec_int)sum[r][v]) * (vec)words_at(scales + v * sizeof(vec)) *
            row_scale;
      }
      if (how == BARE) {
        vec_store(c + v * LANES, y);
        continue;
      }
      y += s->bias[v];
      if (how == ADDED) y += vec_load_some(addend + r * addend_stride + v * LANES, LANES_OF(v));
      vec_store_some(c + v * LANES, vec_clamp(y, low, high), LANES_OF(v));
    }
    c += c_stride;
  }
}

INLINE void multiply_tiles(const code_product *p, acc_range all, prefetcher *ahead,
                           const code_format format, const int rows, const int vectors) {
  common shared, *s = &shared;
  s->ahead = *ahead, s->b_stride = p->panel * WORD, s->runs = p->y_taps * p->x_taps;
  s->last = p->columns - (vectors - 1) * LANES;
  EACH_VECTOR s->bias[v] = p->bias ? vec_load_some(p->bias + v * LANES, LANES_OF(v)) : (vec){0};
  for (int64_t row = all.begin; row < all.end; row += rows) {
    prefetch_tile(p->ahead.c, row, p->c_stride, rows, vectors);
    prefetch_tile(p->ahead.addend, row, p->addend_stride, rows, vectors);
    sums sum;
    EACH_ROW EACH_VECTOR {
      sum[r][v] = (vec_bits){0};
      if (format != INT8) continue;
      sum[r][v] = words_at(p->b + s->b_stride + v * sizeof(vec)) * (uint32_t)p->zeros[row + r];
    }
    add_products(p, s, row, format, rows, vectors, sum);
    EACH_ROW EACH_VECTOR KEEP_IN_A_REGISTER(sum[r][v]);  // or gcc keeps a second copy in the loop
    if (format == INT16 && p->is_bare) {
      finish_tile(p, s, row, format, BARE, rows, vectors, sum);
    } else if (format != INT16 && p->addend) {
      finish_tile(p, s, row, format, ADDED, rows, vectors, sum);
    } else {
      finish_tile(p, s, row, format, CLAMPED, rows, vectors, sum);
    }
  }
  *ahead = s->ahead;
}

// One function for each shape of tile, so that its sums live in registers.
#define DEFINE(format, rows, vectors)                                                   \
  static void tiles_##format##_##rows##x##vectors(const code_product *p, acc_range all, \
                                                  prefetcher *ahead) {                  \
    multiply_tiles(p, all, ahead, format, rows, vectors);                               \
  }
#define ENTRY(format, rows, vectors) \
  [format][vectors - 1][rows - 1] = tiles_##format##_##rows##x##vectors,
#if TILE_VECTORS == 4
#define WIDTHS(X, format, rows) \
  X(format, rows, 1) X(format, rows, 2) X(format, rows, 3) X(format, rows, 4)
#else
#define WIDTHS(X, format, rows) X(format, rows, 1) X(format, rows, 2)
#endif
#define UP_TO_4(X, format) \
  WIDTHS(X, format, 1) WIDTHS(X, format, 2) WIDTHS(X, format, 3) WIDTHS(X, format, 4)
#define UP_TO_6(X, format) UP_TO_4(X, format) WIDTHS(X, format, 5) WIDTHS(X, format, 6)
#if INT8_WORDS == 2
#define SHAPES(X) UP_TO_6(X, BF16) UP_TO_6(X, INT16) UP_TO_4(X, INT8)
#else
#define SHAPES(X) UP_TO_6(X, BF16) UP_TO_6(X, INT16) UP_TO_6(X, INT8)
#endif
SHAPES(DEFINE)
typedef void tiles(const code_product *, acc_range, prefetcher *);
static tiles *const TILES[FORMATS][TILE_VECTORS][TILE_ROWS] = {SHAPES(ENTRY)};

// In tiles of nearly equal height.
void acc_multiply_codes(code_format format, const code_product *p) {
  if (p->rows == 0) return;
  const int vectors = acc_ceildiv(p->columns, LANES);
  const uint32_t count =
      format == INT8 ? acc_ceildiv(p->rows, INT8_ROWS) : acc_ceildiv(p->rows, TILE_ROWS);
  const uint32_t height = (uint32_t)p->rows / count;
  const int64_t taller = (p->rows - height * count) * (height + 1);
  prefetcher ahead = {p->b};
  if (p->ahead.bytes) {
    const int64_t steps = count * p->y_taps * p->x_taps * p->depth / STEP;
    ahead.next = p->ahead.memory;
    ahead.step = acc_min(acc_ceildiv(p->ahead.bytes, steps), asks_for(vectors) * LINE_BYTES);
  }
  tiles *const *by_height = TILES[format][vectors - 1];
  if (taller) by_height[height](p, (acc_range){0, taller}, &ahead);
  by_height[height - 1](p, (acc_range){taller, p->rows}, &ahead);
}
