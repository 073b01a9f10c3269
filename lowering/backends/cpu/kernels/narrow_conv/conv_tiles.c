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
      KEEP_IN_A_REGISTER(w[v][i]);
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

INLINE void add_products(const code_product *p, int64_t row, prefetcher *ahead,
                         const code_format format, const int rows, const int vectors, sums sum) {
  const char *a[TILE_ROWS], *next = ahead->next;
  EACH_ROW a[r] = p->a[row + r];
  const int64_t b_stride = p->panel * WORD, step = ahead->step;
  const char *b = p->b + header_rows(format) * b_stride;
  for (int64_t left = p->y_taps * p->x_taps, x = 0, start = p->offset; left; left--) {
    int64_t k = start + x * p->x_step;
    if (++x == p->x_taps) x = 0, start += p->y_step;
    const int64_t end = k + p->depth;
    do {
      UNROLL for (int i = 0; i < asks_for(vectors); i++)
          __builtin_prefetch(next + i * LINE_BYTES, 0, 2);
      add_step(a, k, b, b_stride, format, rows, vectors, sum);
      b += STEP / WORD * b_stride, next += step;
    } while ((k += STEP) != end);
  }
  ahead->next = next;
}

INLINE void prefetch_rows(const float *first, int64_t stride, const int rows, const int vectors) {
  EACH_ROW {
    UNROLL for (int at = 0; at < vectors * LANES; at += LINE_BYTES / sizeof(float)) {
      __builtin_prefetch(first + r * stride + at);
    }
  }
}

INLINE void finish_tile(const code_product *p, int64_t row, const int rows, const int vectors,
                        sums sum) {
  const int64_t last = p->columns - (vectors - 1) * LANES;
#define COUNT (v == vectors - 1 ? last : LANES)
#define UPDATE(value) sum[r][v] = (vec_bits)(value)
  if (p->bias) {
    EACH_VECTOR {
      const vec bias = vec_load_some(p->bias + v * LANES, COUNT);
      EACH_ROW UPDATE((vec)sum[r][v] + bias);
    }
  }
  if (p->addend) {
    const float *addend = p->addend + row * p->addend_stride;
    EACH_ROW {
      EACH_VECTOR UPDATE((vec)sum[r][v] + vec_load_some(addend + v * LANES, COUNT));
      addend += p->addend_stride;
    }
  }
  if (p->low > -__builtin_inff()) {
    EACH_ROW EACH_VECTOR UPDATE(vec_at_least((vec)sum[r][v], vec_splat(p->low)));
  }
  if (p->high < __builtin_inff()) {
    EACH_ROW EACH_VECTOR UPDATE(vec_at_most((vec)sum[r][v], vec_splat(p->high)));
  }
  const int64_t stride = p->c_stride;
  float *c = p->c + row * stride;
  EACH_ROW {
    EACH_VECTOR vec_store_some(c + v * LANES, (vec)sum[r][v], COUNT);
    c += stride;
  }
}

INLINE void multiply_tile(const code_product *p, int64_t row, prefetcher *ahead,
                          const code_format format, const int rows, const int vectors) {
  if (!p->is_bare) {
    prefetch_rows(p->c + row * p->c_stride, p->c_stride, rows, vectors);
    if (p->addend && p->addend != p->c) {
      prefetch_rows(p->addend + row * p->addend_stride, p->addend_stride, rows, vectors);
    }
  }
  sums sum;
  EACH_ROW EACH_VECTOR {
    const char *totals = p->b + p->panel * WORD + v * sizeof(vec);
    sum[r][v] = format == INT8 ? words_at(totals) * -(uint32_t)p->zeros[row + r] : (vec_bits){0};
  }
  add_products(p, row, ahead, format, rows, vectors, sum);
  if (format != BF16) {
    EACH_ROW {
      const float scale = p->scales[(row + r) * p->scales_step];
      EACH_VECTOR {
        UPDATE(ints_to_floats((vec_int)sum[r][v]) * (vec)words_at(p->b + v * sizeof(vec)) * scale);
      }
    }
  }
  if (!p->is_bare) return finish_tile(p, row, rows, vectors, sum);
  const int64_t stride = p->c_stride;
  float *c = p->c + row * stride;
  EACH_ROW EACH_VECTOR vec_store(c + r * stride + v * LANES, (vec)sum[r][v]);
}

// One function for each shape of tile, so that its sums live in registers.
#define DEFINE(format, rows, vectors)                                                   \
  static void tiles_##format##_##rows##x##vectors(const code_product *p, acc_range all, \
                                                  prefetcher *ahead) {                  \
    for (int64_t row = all.begin; row < all.end; row += rows) {                         \
      multiply_tile(p, row, ahead, format, rows, vectors);                              \
    }                                                                                   \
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
  if (p->wanted_bytes) {
    const int64_t steps = count * p->y_taps * p->x_taps * p->depth / STEP;
    ahead.next = p->wanted;
    ahead.step = acc_min(acc_ceildiv(p->wanted_bytes, steps), asks_for(vectors) * LINE_BYTES);
  }
  tiles *const *by_height = TILES[format][vectors - 1];
  if (taller) by_height[height](p, (acc_range){0, taller}, &ahead);
  by_height[height - 1](p, (acc_range){taller, p->rows}, &ahead);
}
