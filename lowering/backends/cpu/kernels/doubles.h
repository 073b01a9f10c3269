// Vectors in double precision, which take two registers.
#pragma once

#include "vec.h"

typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef float half_a_vec __attribute__((vector_size(2 * LANES)));

typedef struct {
  doubles low, high;
} vec_wide;

#define FROM_UPPER_HALF(lane) (lane % (LANES / 2) + LANES / 2)
#define FROM_LOWER_HALVES(lane) (lane % (LANES / 2) + lane / (LANES / 2) * LANES)

INLINE doubles lower_half_widened(vec v) {
#if defined(ACC_AVX2)
  return _mm256_cvtps_pd(_mm256_castps256_ps128(v));
#elif defined(ACC_AVX512)
  return _mm512_cvtps_pd(_mm512_castps512_ps256(v));
#else
  half_a_vec half;
  memcpy(&half, &v, sizeof half);
  return __builtin_convertvector(half, doubles);
#endif
}

// The upper half may hold anything.
INLINE vec rounded_to_lower_half(doubles v) {
#if defined(ACC_AVX2)
  return _mm256_castps128_ps256(_mm256_cvtpd_ps(v));
#elif defined(ACC_AVX512)
  return _mm512_castps256_ps512(_mm512_cvtpd_ps(v));
#else
  vec rounded = {0};
  UNROLL for (int lane = 0; lane < LANES / 2; lane++) rounded[lane] = v[lane];
  return rounded;
#endif
}

INLINE vec_wide wide_of(vec v) {
  return (vec_wide){lower_half_widened(v), lower_half_widened(SHUFFLE(v, v, FROM_UPPER_HALF))};
}

INLINE vec wide_rounded(vec_wide v) {
  return SHUFFLE(rounded_to_lower_half(v.low), rounded_to_lower_half(v.high), FROM_LOWER_HALVES);
}

INLINE vec_wide wide_add(vec_wide sum, vec v) {
  const vec_wide term = wide_of(v);
  return (vec_wide){sum.low + term.low, sum.high + term.high};
}

// a * b + c. The product is not rounded, even where the processor has no instruction for that.
INLINE vec vec_fused(vec a, vec b, vec c) {
#if defined(ACC_AVX512) || defined(ACC_AVX2) || defined(ACC_NEON)
  return vec_fma(a, b, c);
#else
  const vec_wide x = wide_of(a), y = wide_of(b);
  return wide_rounded(wide_add((vec_wide){x.low * y.low, x.high * y.high}, c));
#endif
}
