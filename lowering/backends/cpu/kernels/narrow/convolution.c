// A convolution in a narrow format.
#include <float.h>

#include "../kernels.h"
#include "words.h"

#define HEADER_ROWS 2  // of a panel of integers

// The least and the largest of some values and 0. `high` is not finite if any value is not.
typedef struct {
  float low, high;
} acc_span;

// A value is scale * (its code as stored - zero).
typedef struct {
  float scale;
  int32_t zero;
} acc_scaling;

// c = clamp(a b + bias + addend), for some rows and one panel.
typedef struct {
  // A row is `y_taps` by `x_taps` runs of `depth` words, which start these steps apart.
  const word *const *a;
  const acc_scaling *scalings;  // of each row
  int64_t rows, y_taps, x_taps, y_step, x_step, depth;
  const word *header, *b;
  int64_t panel;
  const char *cold;  // the weights that will next be wanted from main memory
  int64_t cold_bytes;
  float *c;
  int64_t c_stride, columns;
  const float *bias, *addend;  // either may be null, and the addend may be c
  int64_t addend_stride;
  float low, high;
} acc_narrow_product;

typedef struct {
  int64_t per_word;  // activations
  int64_t unit;      // channels are padded to a multiple of it
  int64_t bytes;     // that so many weights take
  int is_scaled;
  // `count` values, and then zeros, as `words` words.
  void (*narrow)(const float *from, int64_t count, acc_scaling scaling, word *to, int64_t words);
  void (*multiply)(const acc_narrow_product *product);
} acc_format;

#define MOST 127  // of an int8 code, either way

static acc_span acc_span_of(const float *first, int64_t rows, int64_t stride, int64_t count) {
  vec low = {0}, high = {0};
  vec_bits is_nan = {0};  // x - x is NaN unless x is finite, and so is any OR with that
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t at = 0; at < count; at += LANES) {
      const vec x = vec_load_some(first + row * stride + at, count - at);
      low = vec_at_most(low, x), high = vec_at_least(high, x), is_nan |= (vec_bits)(x - x);
    }
  }
  high += (vec)is_nan;
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    low = vec_at_most(low, vec_swap(low, 1 << round));
    high = vec_maximum(high, vec_swap(high, 1 << round));
  }
  return (acc_span){low[0], high[0]};
}

static acc_scaling acc_scaling_for(acc_span span) {
  if (!__builtin_isfinite(span.high)) return (acc_scaling){__builtin_nanf(""), INT8_OFFSET};
  const float step = span.high / (2 * MOST) - span.low / (2 * MOST);
  const float scale = step > FLT_MIN ? step : FLT_MIN;
  return (acc_scaling){scale,
                       INT8_OFFSET - MOST - vec_nearest(vec_splat(span.low * (1 / scale)))[0]};
}

INLINE vec_int int8_codes(vec x, float factor, int32_t zero) {
  return vec_nearest(vec_at_most(x * factor, vec_splat(INT8_OFFSET + MOST - zero))) + zero;
}

static void to_int8(const float *from, int64_t count, acc_scaling scaling, word *to,
                    int64_t words) {
  uint8_t *bytes = (uint8_t *)to;
  const float factor = 1 / scaling.scale;
  if (factor != factor) count = 0;  // the scale alone makes every result NaN
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) {
    bytes_store(bytes + at, int8_codes(vec_load(from + at), factor, scaling.zero));
  }
  if (at < count) {
    const vec_int codes = int8_codes(vec_load_some(from + at, count - at), factor, scaling.zero);
    for (int lane = 0; at < count; lane++) bytes[at++] = codes[lane];
  }
  if (at < 4 * words) memset(bytes + at, scaling.zero, 4 * words - at);
}

INLINE half_a_lane bf16_codes(vec x) {
  const vec_bits bits = (vec_bits)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
  const vec kept = vec_where(vec_ne(x, x), vec_splat(__builtin_nanf("")), (vec)nearest);
  return __builtin_convertvector((vec_bits)kept >> 16, half_a_lane);
}

static void to_bf16(const float *from, int64_t count, acc_scaling unused, word *to, int64_t words) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) {
    const half_a_lane codes = bf16_codes(vec_load(from + at));
    memcpy(to + at / 2, &codes, sizeof codes);
  }
  if (at < count) {
    const half_a_lane codes = bf16_codes(vec_load_some(from + at, count - at));
    memcpy(to + at / 2, &codes, (count - at + 1) / 2 * sizeof(word));
    at = count + count % 2;
  }
  if (at < 2 * words) memset(to + at / 2, 0, (words - at / 2) * sizeof(word));
}

#define JUST_AHEAD 2048  // bytes
#define LINE_BYTES 64
#define LOW_ROWS 4  // a tile of so few waits for memory, and has time to spare

enum { BF16, INT8, KINDS };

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
  add_products(p, row, ahead, kind, rows, vectors, sum);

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
#define LOW(X, rows) HIGH(X, rows)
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

static void acc_multiply_bf16(const acc_narrow_product *p) { multiply(p, BF16); }
static void acc_multiply_int8(const acc_narrow_product *p) { multiply(p, INT8); }

#define BLOCK_ROWS 240
#define LINE_WORDS 16
#define RUN_FLOATS 2048  // of pixels whose scales are found together, so that the divisions overlap

// Sizes, and places in the scratch memory, in words.
typedef struct {
  int64_t height, width, words;  // of the narrowed input, and of one of its pixels
  int64_t depth;                 // of a whole row of the product
  int is_pointwise;
  int64_t scalings, spans, expanded, end;
} plan;

static plan plan_of(const acc_format *f, const acc_layer_job *l, int threads) {
  plan p = {
      .height = l->y.size + 2 * l->y.padding,
      .width = l->x.size + 2 * l->x.padding,
      .words = acc_round_up(l->channels, f->unit) / f->per_word,
      .is_pointwise = l->y.kernel * l->x.kernel == 1 && !l->y.padding && !l->x.padding,
  };
  const int64_t pixels = l->batch * p.height * p.width;
  p.depth = l->y.kernel * l->x.kernel * p.words;
  p.scalings = acc_round_up(pixels * p.words, LINE_WORDS);
  p.spans = p.scalings + (p.is_pointwise ? pixels : l->batch) * sizeof(acc_scaling) / sizeof(word);
  p.expanded =
      acc_round_up(p.spans + l->batch * l->y.size * sizeof(acc_span) / sizeof(word), LINE_WORDS);
  p.end = p.expanded;
  return p;
}

static int64_t acc_narrow_scratch(const acc_format *f, const acc_layer_job *l, int threads) {
  return plan_of(f, l, threads).end;
}

static const float *line_of(const acc_layer_job *l, int64_t image, int64_t y) {
  return acc_row(&l->input, image) + y * l->input.strides[2];
}

static void narrow_pixels(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                          const plan *p, word *scratch) {
  acc_scaling *scalings = (acc_scaling *)(scratch + p->scalings);
  const acc_range mine = acc_share(team, l->batch * p->height * p->width);
  const int64_t stride = l->input.strides[3], most = acc_ceildiv(RUN_FLOATS, l->channels);
  for (int64_t at = mine.begin; at < mine.end;) {
    const int64_t line = at / p->width, x = at % p->width;
    const int64_t count = acc_min(acc_min(mine.end - at, p->width - x), most);
    const float *first = line_of(l, line / p->height, line % p->height) + x * stride;
    for (int64_t i = 0; i < count; i++) {
      const float *pixel = first + i * stride;
      scalings[at + i] =
          f->is_scaled ? acc_scaling_for(acc_span_of(pixel, 1, 0, l->channels)) : (acc_scaling){0};
    }
    for (int64_t i = 0; i < count; i++, at++) {
      f->narrow(first + i * stride, l->channels, scalings[at], scratch + at * p->words, p->words);
    }
  }
}

static acc_scaling scaling_of_lines(const acc_span *spans, int64_t count) {
  acc_span all = {0, 0};
  for (int64_t y = 0; y < count && all.high == all.high; y++) {
    if (spans[y].low < all.low) all.low = spans[y].low;
    if (!(spans[y].high <= all.high)) all.high = spans[y].high;
  }
  return acc_scaling_for(all);
}

static void narrow_line(const acc_format *f, const acc_layer_job *l, const plan *p,
                        const float *line, acc_scaling scaling, word *to) {
  const int64_t margin = l->x.padding * p->words, stride = l->input.strides[3];
  f->narrow(NULL, 0, scaling, to, margin);
  to += margin;
  if (stride == l->channels && l->channels == p->words * f->per_word) {
    return f->narrow(line, l->x.size * stride, scaling, to, l->x.size * p->words + margin);
  }
  for (int64_t x = 0; x < l->x.size; x++, to += p->words) {
    f->narrow(line + x * stride, l->channels, scaling, to, p->words);
  }
  f->narrow(NULL, 0, scaling, to, margin);
}

static void narrow_images(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                          const plan *p, word *scratch) {
  acc_span *spans = (acc_span *)(scratch + p->spans);
  if (f->is_scaled) {
    const acc_range mine = acc_share(team, l->batch * l->y.size);
    for (int64_t at = mine.begin; at < mine.end; at++) {
      const float *line = line_of(l, at / l->y.size, at % l->y.size);
      spans[at] = acc_span_of(line, l->x.size, l->input.strides[3], l->channels);
    }
    acc_wait(team);
  }
  const acc_range mine = acc_share(team, l->batch * p->height);
  acc_scaling scaling = {0};
  for (int64_t at = mine.begin; at < mine.end; at++) {
    const int64_t image = at / p->height, is_first = at % p->height == 0;
    if (f->is_scaled && (is_first || at == mine.begin)) {
      scaling = scaling_of_lines(spans + image * l->y.size, l->y.size);
    }
    if (is_first) ((acc_scaling *)(scratch + p->scalings))[image] = scaling;
    const int64_t y = at % p->height - l->y.padding;
    word *to = scratch + at * p->width * p->words;
    if (y >= 0 && y < l->y.size) {
      narrow_line(f, l, p, line_of(l, image, y), scaling, to);
    } else {
      f->narrow(NULL, 0, scaling, to, p->width * p->words);
    }
  }
}

typedef struct {
  acc_range pixels;
  const word *a[BLOCK_ROWS];
  acc_scaling scalings[BLOCK_ROWS];
} block;

static void point_at_input(const acc_layer_job *l, const plan *p, const word *scratch, block *b) {
  const acc_scaling *scalings = (const acc_scaling *)(scratch + p->scalings);
  int64_t x = b->pixels.begin % l->x.out_size, y = b->pixels.begin / l->x.out_size;
  int64_t image = y / l->y.out_size;
  y %= l->y.out_size;
  for (int64_t row = 0; row < acc_length(b->pixels); row++) {
    const int64_t corner = (image * p->height + y * l->y.stride) * p->width + x * l->x.stride;
    b->a[row] = scratch + corner * p->words;
    b->scalings[row] = scalings[p->is_pointwise ? corner : image];
    if (++x == l->x.out_size) x = 0, y++;
    if (y == l->y.out_size) y = 0, image++;
  }
}

static void multiply_panel(const acc_format *f, const acc_layer_job *l, const plan *p,
                           const block *b, int64_t panel) {
  const int64_t header = f->is_scaled ? HEADER_ROWS * l->panel : 0;
  const int64_t bytes =
      header * sizeof(word) + p->depth * f->per_word / f->unit * f->bytes * l->panel;
  const word *weights = (const word *)((const char *)l->weights.data + panel * bytes);
  const int64_t pixel = b->pixels.begin, column = panel * l->panel;
  const int64_t columns = acc_min(l->panel, l->out_channels - column);
  const int64_t x_taps = l->x.dilation == 1 ? 1 : l->x.kernel;  // adjacent pixels are one run
  f->multiply(&(acc_narrow_product){
      .a = b->a,
      .scalings = b->scalings,
      .rows = acc_length(b->pixels),
      .y_taps = l->y.kernel,
      .x_taps = x_taps,
      .y_step = l->y.dilation * p->width * p->words,
      .x_step = l->x.dilation * p->words,
      .depth = l->x.kernel / x_taps * p->words,
      .header = weights,
      .b = weights + header,
      .panel = l->panel,
      .cold = (const char *)weights + bytes,
      .cold_bytes = bytes,
      .c = acc_row(&l->output, pixel) + column,
      .c_stride = l->output.strides[0],
      .columns = columns,
      .bias = l->bias.data ? (const float *)l->bias.data + column : NULL,
      .addend = l->residual.data ? acc_row(&l->residual, pixel) + column : NULL,
      .addend_stride = l->residual.strides[0],
      .low = l->low,
      .high = l->high,
  });
  acc_finish(&l->epilogue, b->pixels, (acc_range){column, column + columns});
}

static void acc_run_narrow(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                           float *memory) {
  const acc_range pixels = {0, l->batch * l->y.out_size * l->x.out_size};
  if (pixels.end == 0) return;
  const plan p = plan_of(f, l, team->count);
  word *scratch = (word *)memory;
  (p.is_pointwise ? narrow_pixels : narrow_images)(f, team, l, &p, scratch);
  acc_wait(team);

  // Threads share the panels of a block, unless there are too few to go round.
  const int64_t panels = acc_ceildiv(l->out_channels, l->panel);
  int64_t blocks = acc_ceildiv(pixels.end, BLOCK_ROWS);
  if (blocks * panels < 4 * team->count && blocks * panels % team->count) {
    blocks = acc_min(acc_round_up(blocks, team->count), acc_ceildiv(pixels.end, TILE_ROWS));
  }
  acc_queue queue =
      acc_queue_of(team, blocks * panels, (float)pixels.end * l->out_channels * p.depth);
  block b;
  for (int64_t item, pointed_at = -1; (item = acc_take(&queue)) >= 0;) {
    if (item / panels != pointed_at) {
      b.pixels = acc_part(pixels, blocks, pointed_at = item / panels);
      point_at_input(l, &p, scratch, &b);
    }
    multiply_panel(f, l, &p, &b, item % panels);
  }
}

#define FORMAT(name, ...)                                                         \
  static const acc_format name = {__VA_ARGS__};                                   \
  static void run_##name(const acc_team *team, const void *job, float *scratch) { \
    acc_run_narrow(&name, team, job, scratch);                                    \
  }                                                                               \
  static int64_t scratch_for_##name(const void *job, int threads) {               \
    return acc_narrow_scratch(&name, job, threads);                               \
  }                                                                               \
  const acc_kernel acc_##name = {run_##name, scratch_for_##name}

FORMAT(conv_bf16, .per_word = 2, .unit = 2, .bytes = 4, .narrow = to_bf16,
       .multiply = acc_multiply_bf16);
FORMAT(conv_int8, .per_word = 4, .unit = 4, .bytes = 4, .is_scaled = 1, .narrow = to_int8,
       .multiply = acc_multiply_int8);
