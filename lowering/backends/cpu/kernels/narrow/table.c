// The narrow formats, and how each narrows a row of the input.
#include <float.h>

#include "mixing.h"

// As in acc/ir/codes.py.
#define MOST_LEVELS (1 << 13)
#define LEVELS_OF_A_ROW (1 << 25)
#define MOST_NORM 159
#define MOST_PAIR 127

#define AT_ONCE 16  // chunks take each step together, so that their chains of instructions overlap

// The vector at `at` of a row that zeros follow.
INLINE vec vector_at(const float *values, int64_t count, int64_t at) {
  return at < count ? vec_load_some(values + at, count - at) : (vec){0};
}

INLINE vec_int swapped(vec_int v, int distance) { return (vec_int)vec_swap((vec)v, distance); }

INLINE int32_t largest_lane(vec_int v) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    v = ints_maximum(v, swapped(v, 1 << round));
  }
  return v[0];
}

// Give each lane of a slab the sum of its `count` neighbours.
INLINE void add_neighbours(vec_int slab[SLAB], const int count) {
  UNROLL for (int round = __builtin_ctz(count) - 1; round >= 0; round--) {
    vec_int other[SLAB];
    UNROLL for (int i = 0; i < SLAB; i++) {
      other[i] = 1 << round < LANES ? swapped(slab[i], 1 << round) : slab[i ^ (1 << round) / LANES];
    }
    UNROLL for (int i = 0; i < SLAB; i++) slab[i] += other[i];
  }
}

// Mix a row into its room. Returns the largest size there, or one that is not finite.
static float mix_row(const acc_narrowing *row) {
  const float *values = row->values, *factors = row->factors;
  float *to = row->room;
  vec_int peak = {0};  // as bits, a NaN is larger than any number
  for (int64_t left = row->count; left > 0; left -= MIXED) {
    vec chunk[4 * SLAB];
    if (__builtin_expect(left >= MIXED, 1)) {
      UNROLL for (int i = 0; i < 4 * SLAB; i++) chunk[i] = vec_load(values + i * LANES);
    } else {
      UNROLL for (int i = 0; i < 4 * SLAB; i++) chunk[i] = vector_at(values, left, i * LANES);
    }
    UNROLL for (int i = 0; i < 4 * SLAB; i++) chunk[i] *= vec_load(factors + i * LANES);
    mix(chunk);
    UNROLL for (int i = 0; i < 4 * SLAB; i++) {
      peak = ints_maximum(peak, (vec_int)chunk[i] & INT32_MAX);
      vec_store(to + i * LANES, chunk[i]);
    }
    values += MIXED, factors += MIXED, to += MIXED;
  }
  return ((vec)ints_splat(largest_lane(peak)))[0];
}

typedef struct {
  int32_t squares, pairs;  // the largest sum of a run's squared levels, and of two levels' sizes
  int32_t multiplier;      // the least that keeps the codes within their bounds
  float factor;            // its inverse
} sizing;

// Round a mixed chunk to levels, in place.
INLINE void to_levels(float *chunk, float factor, sizing *size) {
  vec_int squares = {0}, pairs = {0};
  UNROLL for (int half = 0; half < 2; half++) {
    vec_int sums[SLAB];
    UNROLL for (int i = 0; i < SLAB; i++) {
      float *first = chunk + (2 * half * SLAB + i) * LANES, *second = first + CHUNK_LINES;
      const vec_int a = vec_nearest(vec_load(first) * factor),
                    b = vec_nearest(vec_load(second) * factor);
      vec_store(first, ints_to_floats(a)), vec_store(second, ints_to_floats(b));
      pairs = ints_maximum(pairs, ints_abs(a) + ints_abs(b));
      sums[i] = a * a + b * b;
    }
    add_neighbours(sums, CHUNK_LINES / 2);
    UNROLL for (int i = 0; i < SLAB; i++) squares = ints_maximum(squares, sums[i]);
  }
  size->squares = largest_lane(squares), size->pairs = largest_lane(pairs);
}

INLINE void choose_multiplier(sizing *size) {
  const int32_t norm = __builtin_sqrt(size->squares);
  size->multiplier = acc_max(norm / MOST_NORM, size->pairs / MOST_PAIR) + 1;
  size->factor = 1.0f / size->multiplier;
}

INLINE void to_codes(const float *levels, const sizing *size, int8_chunk *to) {
  const float factor = size->factor;
  vec_int sums[SLAB];  // of the words' low halves, plus 2^16 times those of their high ones
  UNROLL for (int i = 0; i < SLAB; i++) {
    vec_bits codes[4];
    UNROLL for (int byte = 0; byte < 4; byte++) {
      codes[byte] = (vec_bits)vec_nearest(vec_load(levels + (byte * SLAB + i) * LANES) * factor);
    }
    // With 128 added to each, the codes borrow nothing from their neighbours.
    const vec_bits even = codes[0] + (codes[2] << 16), odd = codes[1] + (codes[3] << 16);
    words_store(to->codes + i * LANES, (even + (odd << 8) + 0x80808080) ^ 0x80808080);
    sums[i] = (vec_int)(even + odd);
  }
  add_neighbours(sums, RUN_LINES);
  int32_t all = 0;
  UNROLL for (int line = 0; line < CHUNK_LINES; line += RUN_LINES) {
    const int32_t both = sums[line / LANES][line % LANES], low = (int16_t)both;
    to->starts[line / RUN_LINES] = run_start(low, (both - low) >> 16);
    all += both;
  }
  to->totals = all + ((int16_t)all < 0) * 0x10000;
  to->multiplier = run_multiplier(size->multiplier);
}

static float to_int8(const acc_narrowing *row) {
  const int64_t chunks = row->chunks, stride = row->stride;
  float *const room = row->room;
  char *const to = row->to;
  const float peak = mix_row(row);
  if (!__builtin_isfinite(peak)) {
    for (int64_t i = 0; i < chunks; i++) memset(to + i * stride, 0, sizeof(int8_chunk));
    return __builtin_nanf("");
  }
  int64_t levels = MOST_LEVELS;
  while (levels * chunks * MIXED > LEVELS_OF_A_ROW) levels /= 2;
  const float step = peak / levels, scale = step > FLT_MIN ? step : FLT_MIN, factor = 1 / scale;
  for (int64_t first = 0; first < chunks; first += AT_ONCE) {
    const int64_t count = acc_min(chunks - first, AT_ONCE);
    sizing sizes[AT_ONCE];
    for (int64_t i = 0; i < count; i++) to_levels(room + (first + i) * MIXED, factor, sizes + i);
    for (int64_t i = 0; i < count; i++) choose_multiplier(sizes + i);
    for (int64_t i = first; i < first + count; i++) {
      to_codes(room + i * MIXED, &sizes[i - first], (int8_chunk *)(to + i * stride));
    }
  }
  return scale;
}

INLINE void store_floats(vec values[2 * SLAB], void *to, const int is_bf16) {
#if defined(ACC_BF16)
  if (is_bf16) return words_store(to, (vec_bits)_mm512_cvtne2ps_pbh(values[1], values[0]));
#endif
  UNROLL for (int i = 0; i < 2 * SLAB; i++) {
    vec_store((float *)to + i * LANES, is_bf16 ? vec_as_bf16(values[i]) : values[i]);
  }
}

INLINE float to_floats(const acc_narrowing *row, const int is_bf16) {
  const float *values = row->values;
  const int64_t stride = row->stride;
  char *to = row->to;
  for (int64_t left = row->count; left > 0; left -= 2 * CHUNK_LINES, to += stride) {
    vec chunk[2 * SLAB];
    UNROLL for (int i = 0; i < 2 * SLAB; i++) chunk[i] = vector_at(values, left, i * LANES);
    store_floats(chunk, to, is_bf16);
    values += 2 * CHUNK_LINES;
  }
  return 1;
}

static float to_fp32(const acc_narrowing *row) { return to_floats(row, 0); }
static float to_bf16_values(const acc_narrowing *row) { return to_floats(row, 1); }

#define OF_HALVES .inputs = 2 * CHUNK_LINES, .lines = CHUNK_LINES
#define AS_FLOATS .expanded_lines = 2 * CHUNK_LINES, .expanded_tiles = acc_fp32_tiles
#define OF_INTEGERS .inputs = MIXED, .bytes = sizeof(int8_chunk), .is_scaled = 1, .narrow = to_int8

const acc_format acc_fp16_format = {
    OF_HALVES,
    AS_FLOATS,
    .bytes = sizeof(float_chunk),
    .narrow = to_fp32,
    .tiles = acc_fp16_tiles,
    .expand = acc_expand_fp16,
    .most_rows = 3 * TILE_ROWS,
};
const acc_format acc_bf16_format = {
    OF_HALVES, .bytes = sizeof(bf16_chunk), .narrow = to_bf16_values,   .tiles = acc_bf16_tiles,
#if !defined(ACC_BF16)
    AS_FLOATS, .expand = acc_expand_bf16,   .most_rows = 3 * TILE_ROWS,
#endif
};
const acc_format acc_int8_format = {OF_INTEGERS, .lines = CHUNK_LINES, .tiles = acc_int8_tiles};
const acc_format acc_int4_format = {
    OF_INTEGERS,
    .lines = INT4_LINES,
    .tiles = acc_int4_tiles,
    .expand = acc_expand_int4,
    .most_rows = INT4_TILE_ROWS,
    .expanded_lines = CHUNK_LINES,
    .expanded_tiles = acc_int8_tiles,
};
