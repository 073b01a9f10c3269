// The register-tiled products. Each sum takes its terms in order, whatever the tile.
#include "../caches.h"
#include "narrow.h"

#define VECTORS (STRIP / LANES)
// Stops gcc from overlapping two steps, for which there are too few registers.
#define FINISH_FIRST __asm__("" ::: "memory")

enum { FP32, FP16, BF16, INT8, INT4 };

INLINE const char *prefetched(const char *next, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch(next + at, 0, 2);
  return next + bytes;
}

// The weights of the first or the second of two inputs, as floats.
INLINE vec floats_at(const word *lines, int which, int vector, const int kind) {
  const int at = which * STRIP + vector * LANES;
  if (kind == FP32) return (vec)words_load(lines + at);
  if (kind == FP16) return vec_load_f16((const uint16_t *)lines + at);
  const vec_bits pairs = words_load(lines + vector * LANES);
  return (vec)(which ? pairs & 0xffff0000 : pairs << 16);
}

// Add the products of inputs 2 * pair and 2 * pair + 1 of each row's chunk.
INLINE void add_pair(vec sum[][VECTORS], const void *chunks, int64_t pair, const word *lines,
                     const int kind, const int rows) {
  vec weights[VECTORS];
#if defined(ACC_BF16)
  if (kind == BF16) {
    UNROLL for (int v = 0; v < VECTORS; v++) weights[v] = (vec)words_load(lines + v * LANES);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec_bits x = words_splat(((const bf16_chunk *)chunks)[r].pairs[pair]);
      UNROLL for (int v = 0; v < VECTORS; v++) ACCUMULATE(vdpbf16ps, sum[r][v], x, weights[v]);
    }
    return;
  }
#endif
  UNROLL for (int which = 0; which < 2; which++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      vec loaded = floats_at(lines, which, v, kind);
      KEEP_IN_A_REGISTER(loaded);
      weights[v] = loaded;
    }
    UNROLL for (int r = 0; r < rows; r++) {
      const vec x = vec_splat(((const float_chunk *)chunks)[r].values[2 * pair + which]);
      UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = vec_fma(x, weights[v], sum[r][v]);
    }
    FINISH_FIRST;
  }
}

INLINE void add_floats(const acc_operands *p, word *sums, const int kind, const int rows) {
  vec sum[TILE_ROWS][VECTORS];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      sum[r][v] = (vec)words_load(sums + r * STRIP + v * LANES);
    }
  }
  const char *chunks = p->rows, *next = p->next;
  const word *lines = p->weights;
  int64_t left = p->chunks;
  do {
    next = prefetched(next, p->step);
    for (int64_t pair = 0; pair < CHUNK_LINES; pair++, lines += (1 + (kind == FP32)) * STRIP) {
      add_pair(sum, chunks, pair, lines, kind, rows);
    }
    chunks += rows * (kind == BF16 ? sizeof(bf16_chunk) : sizeof(float_chunk));
  } while (--left);
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      words_store(sums + r * STRIP + v * LANES, (vec_bits)sum[r][v]);
    }
  }
}

INLINE vec_bits nibbles_at(const word *chunk, int line) {
  return words_load(chunk + (1 + line / 2) * STRIP) >> line % 2 * 4 & 0x0f0f0f0f;
}

// A line of a chunk of a strip, as int8. A nibble times the step
// fits a byte, and so does that plus the base, so two are made at once.
INLINE vec_bits codes_at(const word *chunk, int line, int vector, const int kind) {
  chunk += vector * LANES;
  if (kind == INT8) return words_load(chunk + line * STRIP);
  const vec_half_bits group = (vec_half_bits)words_load(chunk), base = group >> 8;
  return (vec_bits)((vec_half_bits)nibbles_at(chunk, line) * (group & 0xff) + (base | base << 8));
}

typedef vec_bits totals[VECTORS] __attribute__((may_alias));  // of a row

INLINE void add_run(const int8_chunk *chunks, const word *weights, int run, totals *total,
                    const int kind, const int rows) {
  vec_bits sum[TILE_ROWS][VECTORS];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = words_splat(chunks[r].starts[run]);
  }
  UNROLL for (int i = 0; i < RUN_LINES; i++) {
    const int line = run * RUN_LINES + i;
    vec_bits codes[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = codes_at(weights, line, v, kind);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec_bits x = words_splat(chunks[r].codes[line]);
      UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = dot_int8(sum[r][v], codes[v], x);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    const vec_bits multiplier = words_splat(chunks[r].multiplier);
    UNROLL for (int v = 0; v < VECTORS; v++) total[r][v] += run_total(sum[r][v], multiplier);
  }
}

#if RUN_LINES < CHUNK_LINES
// Where each half of a lane keeps a sum, it belongs to one group. So the nibbles are multiplied as
// they are, and the step and the base are applied to their sum, which is within 15 * 32^0.5 times
// the norm of two runs.
INLINE void add_nibbles(const int8_chunk *chunks, const word *weights, totals *total,
                        const int rows) {
  vec_bits sum[INT4_TILE_ROWS][VECTORS] = {0};
  UNROLL for (int line = 0; line < CHUNK_LINES; line++) {
    vec_bits nibbles[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) nibbles[v] = nibbles_at(weights + v * LANES, line);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec_bits x = words_splat(chunks[r].codes[line]);
      UNROLL for (int v = 0; v < VECTORS; v++) sum[r][v] = dot_int8(sum[r][v], nibbles[v], x);
    }
  }
  UNROLL for (int v = 0; v < VECTORS; v++) {
    const vec_half_bits group = (vec_half_bits)words_load(weights + v * LANES);
    const vec_bits step = (vec_bits)(group & 0xff), base = (vec_bits)((group >> 8) - 128);
    UNROLL for (int r = 0; r < rows; r++) {
      const vec_bits exact =
          dot_halves(sum[r][v], step) + dot_halves(words_splat(chunks[r].totals), base);
      total[r][v] += exact * (words_splat(chunks[r].multiplier) >> 16);
    }
  }
}
#endif

INLINE void add_chunk(const int8_chunk *chunks, const word *weights, totals *total, const int kind,
                      const int rows) {
#if RUN_LINES < CHUNK_LINES
  if (kind == INT4) return add_nibbles(chunks, weights, total, rows);
#endif
  UNROLL for (int run = 0; run < CHUNK_LINES / RUN_LINES; run++) {
    add_run(chunks, weights, run, total, kind, rows);
    FINISH_FIRST;
  }
}

// For `rows` of the tile's `height`, from `first` on.
INLINE void add_chunks(const acc_operands *p, totals *total, const int kind, const int first,
                       const int rows, const int height) {
  const int8_chunk *chunks = (const int8_chunk *)p->rows + first;
  const word *weights = p->weights;
  const int64_t step = rows == height ? p->step : acc_ceildiv(p->step, 2);
  const char *next = p->next + (first ? p->chunks * step : 0);
  for (int64_t left = p->chunks; left; left--, chunks += height) {
    next = prefetched(next, step);
    add_chunk(chunks, weights, total, kind, rows);
    weights += (kind == INT8 ? CHUNK_LINES : INT4_LINES) * STRIP;
  }
}

// Half of a tile leaves registers for its totals. With AVX-512 VNNI on Zen 4, that is 5% faster
// than a whole one that adds to them in memory.
INLINE void add_half(const acc_operands *p, totals *sums, const int first, const int rows,
                     const int height) {
  totals held[TILE_ROWS / 2];
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) held[r][v] = sums[first + r][v];
  }
  add_chunks(p, held, INT8, first, rows, height);
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int v = 0; v < VECTORS; v++) sums[first + r][v] = held[r][v];
  }
}

INLINE void add_integers(const acc_operands *p, word *sums, const int kind, const int rows) {
  if (kind == INT8 && LANES == 16 && RUN_LINES == CHUNK_LINES && rows > TILE_ROWS / 2) {
    add_half(p, (totals *)sums, 0, rows / 2, rows);
    add_half(p, (totals *)sums, rows / 2, rows - rows / 2, rows);
  } else {
    add_chunks(p, (totals *)sums, kind, 0, rows, rows);
  }
}

INLINE void expand_halves(const word *from, int64_t chunks, word *to, const int kind) {
  for (int64_t left = chunks * CHUNK_LINES; left; left--, from += STRIP, to += 2 * STRIP) {
    vec floats[2 * VECTORS];
    UNROLL for (int i = 0; i < 2 * VECTORS; i++) {
      floats[i] = floats_at(from, i / VECTORS, i % VECTORS, kind);
    }
    UNROLL for (int i = 0; i < 2 * VECTORS; i++) words_store(to + i * LANES, (vec_bits)floats[i]);
  }
}

void acc_expand_fp16(const word *from, int64_t chunks, word *to) {
  expand_halves(from, chunks, to, FP16);
}

void acc_expand_bf16(const word *from, int64_t chunks, word *to) {
  expand_halves(from, chunks, to, BF16);
}

void acc_expand_int4(const word *restrict from, int64_t chunks, word *restrict to) {
  for (; chunks; chunks--, from += INT4_LINES * STRIP, to += CHUNK_LINES * STRIP) {
    for (int v = 0; v < VECTORS; v++) {
      UNROLL for (int line = 0; line < CHUNK_LINES; line++) {
        words_store(to + line * STRIP + v * LANES, codes_at(from, line, v, INT4));
      }
    }
  }
}

// One function for each height of tile, so that its sums live in registers.
#define DEFINE(kind, rows)                                                              \
  static void tile_##kind##_##rows(const acc_operands *p, word *sums) {                 \
    if (rows > (kind == INT4 ? INT4_TILE_ROWS : TILE_ROWS)) __builtin_trap();           \
    kind >= INT8 ? add_integers(p, sums, kind, rows) : add_floats(p, sums, kind, rows); \
  }
#define ENTRY(kind, rows) tile_##kind##_##rows,
#define HEIGHTS(X, kind) \
  X(kind, 1)             \
  X(kind, 2)             \
  X(kind, 3)             \
  X(kind, 4)             \
  X(kind, 5) X(kind, 6) X(kind, 7) X(kind, 8) X(kind, 9) X(kind, 10) X(kind, 11) X(kind, 12)
#define TILES(name, kind) \
  HEIGHTS(DEFINE, kind)   \
  acc_tile *const acc_##name##_tiles[] = {HEIGHTS(ENTRY, kind)}

TILES(fp32, FP32);
TILES(fp16, FP16);
TILES(bf16, BF16);
TILES(int8, INT8);
TILES(int4, INT4);
