// Vectors of 64-bit integers. Each takes two registers, and has the lanes and the masks of a `vec`.
#pragma once

#include "integers.h"

typedef int64_t longs __attribute__((vector_size(4 * LANES)));
typedef uint64_t long_bits __attribute__((vector_size(4 * LANES)));

typedef struct {
  longs low, high;
} vec_long;

#define LOW_WORDS(lane) (2 * lane)
#define HIGH_WORDS(lane) (2 * lane + 1)

INLINE vec_long longs_of_words(vec_int low, vec_int high) {
  return (vec_long){(longs)SHUFFLE(low, high, FROM_FIRST_HALVES),
                    (longs)SHUFFLE(low, high, FROM_SECOND_HALVES)};
}

INLINE vec_long ints_to_longs(vec_int v) { return longs_of_words(v, v >> 31); }
INLINE vec_int longs_to_ints(vec_long v) {
#if defined(ACC_AVX2)  // gcc would cross the halves twice
  const vec mixed = _mm256_shuffle_ps((vec)v.low, (vec)v.high, 0x88);
  return (vec_int)_mm256_permute4x64_epi64((__m256i)mixed, 0xd8);
#else
  return (vec_int)SHUFFLE((vec)v.low, (vec)v.high, LOW_WORDS);
#endif
}

INLINE vec_long longs_splat(int64_t x) { return (vec_long){x + (longs){0}, x + (longs){0}}; }
INLINE int64_t longs_lane(vec_long v, int lane) {
  return lane < LANES / 2 ? v.low[lane] : v.high[lane - LANES / 2];
}

// first, first + step, and so on.
INLINE vec_long longs_ramp(int64_t first, int64_t step) {
  const vec_long numbers = ints_to_longs(LANE_NUMBERS);
  return (vec_long){first + numbers.low * step, first + numbers.high * step};
}

// `result` is in terms of x and y, which are halves of the operands.
#define ON_HALVES(name, result)                                                    \
  INLINE longs halves_##name(longs x, longs y) { return result; }                  \
  INLINE vec_long name(vec_long a, vec_long b) {                                   \
    return (vec_long){halves_##name(a.low, b.low), halves_##name(a.high, b.high)}; \
  }
#define COMPARISON(name, sign)                                                            \
  INLINE vec_mask name(vec_long a, vec_long b) {                                          \
    return mask_of_bits(longs_to_ints((vec_long){a.low sign b.low, a.high sign b.high})); \
  }

ON_HALVES(longs_add, x + y)
ON_HALVES(longs_sub, x - y)
ON_HALVES(longs_mul, x *y)
ON_HALVES(longs_and, x &y)
ON_HALVES(longs_or, x | y)
ON_HALVES(longs_xor, x ^ y)
ON_HALVES(longs_shl, (longs)((long_bits)x << (long_bits)(y & 63)))
ON_HALVES(longs_shr, x >> (y & 63))
ON_HALVES(longs_maximum, x ^ ((x ^ y) & (x < y)))
ON_HALVES(longs_minimum, x ^ ((x ^ y) & (y < x)))
COMPARISON(longs_eq, ==)
COMPARISON(longs_ne, !=)
COMPARISON(longs_lt, <)
COMPARISON(longs_le, <=)

INLINE vec_long longs_neg(vec_long v) { return longs_sub(longs_splat(0), v); }
INLINE vec_long longs_abs(vec_long v) { return longs_maximum(v, longs_neg(v)); }
INLINE vec_long longs_clamp(vec_long index, int64_t size) {
  return longs_maximum(longs_minimum(index, longs_splat(size - 1)), longs_splat(0));
}

INLINE vec_long longs_where(vec_mask mask, vec_long yes, vec_long no) {
  const vec_int bits = mask_to_bits(mask);
  return longs_xor(no, longs_and(longs_xor(yes, no), longs_of_words(bits, bits)));
}

// Few processors convert between floats and 64 bits in vectors, and few numbers need them to.
INLINE vec longs_to_floats(vec_long v) {
  const vec_int low = longs_to_ints(v);
  const vec_int high = (vec_int)SHUFFLE((vec)v.low, (vec)v.high, HIGH_WORDS);
  if (!__builtin_expect(mask_any(ints_ne(low >> 31, high)), 0)) return ints_to_floats(low);
  float each[LANES];
  for (int lane = 0; lane < LANES; lane++) each[lane] = longs_lane(v, lane);
  return vec_load(each);
}

INLINE vec_long floats_to_longs(vec v) {
  const vec_mask fits = vec_lt((vec)((vec_bits)v & 0x7fffffff), vec_splat(0x1p31f));
  if (!__builtin_expect(mask_any(~fits), 0)) return ints_to_longs(floats_to_ints(v));
  int64_t each[LANES];
  for (int lane = 0; lane < LANES; lane++) each[lane] = v[lane];
  return (vec_long){(longs)ints_load((int32_t *)each, LANES),
                    (longs)ints_load((int32_t *)each + LANES, LANES)};
}
