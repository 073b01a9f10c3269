// Functions of vectors, within a few units in the last place, and as libm's at NaN and infinity.
//
// The coefficients are minimax fits of the relative error, lowest power first.
#pragma once

#include "vec.h"

#define INF __builtin_inff()
#define POLYNOMIAL(x, ...) \
  polynomial(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

INLINE vec polynomial(vec x, const float *coefficients, const int count) {
  vec sum = vec_splat(coefficients[count - 1]);
  UNROLL for (int i = count - 2; i >= 0; i--) sum = vec_fma(sum, x, vec_splat(coefficients[i]));
  return sum;
}

INLINE vec vec_abs(vec x) { return (vec)((vec_bits)x & 0x7fffffff); }

INLINE vec vec_sqrt(vec x) {
#if defined(ACC_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(ACC_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(ACC_NEON)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

#define ROUNDER 0x1.8p23f      // adding it leaves the nearest whole number in the low bits
#define LN2_HIGH 0.693359375f  // with so few bits that its multiples are exact
#define LN2_LOW -2.12194440e-4f

// x = count ln 2 + rest. `rounded` is count + ROUNDER.
typedef struct {
  vec rounded, count, rest;
} ln2_multiple;

INLINE ln2_multiple less_ln2(vec x) {
  const vec rounded = vec_fma(x, vec_splat(1.44269504f), vec_splat(ROUNDER)), n = rounded - ROUNDER;
  return (ln2_multiple){rounded, n,
                        vec_fma(n, vec_splat(-LN2_LOW), vec_fma(n, vec_splat(-LN2_HIGH), x))};
}

// For r within ln 2 / 2 of 0. Even and odd powers apart halve the chain of dependent steps.
INLINE vec exp_near_zero(vec r) {
  const vec square = r * r, odd = POLYNOMIAL(square, 0.999999707f, 0.166676368f, 0.008290296f);
  return vec_fma(r, odd, POLYNOMIAL(square, 1, 0.499991491f, 0.041897987f));
}

// 2^doublings exp(x). `x` is NaN, or between -104 and 90.
INLINE vec exp_in_range(vec x, const int doublings) {
  const ln2_multiple p = less_ln2(x);
  const vec near = exp_near_zero(p.rest);
#if defined(ACC_AVX512)
  return _mm512_scalef_ps(near, doublings ? p.count + (float)doublings : p.count);
#else  // in two factors, since the power of 2 may not be a normal number
  const vec_bits twice_biased =
      (vec_bits)p.rounded - (vec_bits)vec_splat(ROUNDER - 254 - doublings);
  const vec_bits half = twice_biased >> 1;
  return near * (vec)(half << 23) * (vec)((twice_biased - half) << 23);
#endif
}

INLINE vec vec_exp(vec x) { return exp_in_range(vec_clamp(x, vec_splat(-104), vec_splat(89)), 0); }

// For x <= 0, with 0 in place of results so small that arithmetic on them would be slow. It takes
// ln 2 in one part, which costs the smallest a few last places.
INLINE vec vec_exp_or_zero(vec x) {
  const vec rounded = vec_fma(x, vec_splat(1.44269504f), vec_splat(ROUNDER + 127));
  const vec r = vec_fma(rounded - (ROUNDER + 127), vec_splat(-(LN2_HIGH + LN2_LOW)), x);
  const vec exp = exp_near_zero(r) * (vec)((vec_bits)rounded << 23);
#if defined(ACC_AVX512)
  return vec_where(vec_lt(x, vec_splat(-80)), (vec){0}, exp);
#else
  return (vec)(~vec_lt(x, vec_splat(-80)) & (vec_int)exp);
#endif
}

INLINE vec vec_sigmoid(vec x) { return 1.0f / (1.0f + vec_exp(-x)); }

// x P(x^2) / Q(x^2), up to `limit`, from where the function rounds to 1.
#define SATURATING(x, limit, P, Q)                                    \
  const vec near = vec_clamp(x, vec_splat(-limit), vec_splat(limit)); \
  const vec square = near * near;                                     \
  return vec_clamp(near * P / Q, vec_splat(-1), vec_splat(1))

INLINE vec vec_erf(vec x) {
  SATURATING(x, 3.92f,
             POLYNOMIAL(square, 1.128379146f, 1.904083404e-1f, 5.274891981e-2f, 3.765685750e-3f,
                        2.848821856e-4f, 2.050043468e-6f),
             POLYNOMIAL(square, 1, 5.020777388e-1f, 1.141098404e-1f, 1.496935288e-2f,
                        1.162548512e-3f, 3.809123787e-5f));
}

INLINE vec vec_tanh(vec x) {
  SATURATING(
      x, 9.0f,
      POLYNOMIAL(square, 1, 1.338101420e-1f, 3.495574490e-3f, 2.060885500e-5f, 1.335433991e-8f),
      POLYNOMIAL(square, 1, 4.671432979e-1f, 2.587693047e-2f, 3.285612399e-4f, 7.776428136e-7f));
}

// A positive number, as 2^exponent times a mantissa that is within sqrt(2) of 1.
typedef struct {
  vec exponent, mantissa;
} binary_form;

INLINE binary_form binary_form_of(vec x) {
  const vec_mask is_tiny = vec_lt(x, vec_splat(0x1p-126f));
  const vec_bits bits = (vec_bits)vec_where(is_tiny, x * 0x1p23f, x);
  const vec_int exponent = (vec_int)(bits - (vec_bits)vec_splat(0.70710678f)) >> 23;
  return (binary_form){
      __builtin_convertvector(exponent, vec) - vec_where(is_tiny, vec_splat(23), (vec){0}),
      (vec)(bits - ((vec_bits)exponent << 23))};
}

// log(m) = 2 atanh((m - 1) / (m + 1))
INLINE vec log_near_one(vec m) {
  const vec s = (m - 1.0f) / (m + 1.0f);
  return s * POLYNOMIAL(s * s, 2, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
}

// `log` where x is positive and finite, and elsewhere what any logarithm of x is.
INLINE vec log_or_special(vec x, vec log) {
  const vec special =
      vec_where(vec_eq(x, (vec){0}), vec_splat(-INF), vec_splat(__builtin_nanf("")));
  const vec finite = vec_where(vec_lt((vec){0}, x), log, special);
  return vec_where(vec_eq(x, vec_splat(INF)), x, finite);
}

INLINE vec vec_log(vec x) {
  const binary_form p = binary_form_of(x);
  const vec small = vec_fma(p.exponent, vec_splat(LN2_LOW), log_near_one(p.mantissa));
  return log_or_special(x, vec_fma(p.exponent, vec_splat(LN2_HIGH), small));
}

// The rounding of 1 + x is undone by the ratio of x to what was really added.
INLINE vec vec_log1p(vec x) {
  const vec sum = x + 1.0f, added = sum - 1.0f;
  const vec_mask is_x = vec_eq(added, (vec){0}) | vec_eq(x, vec_splat(INF));
  return vec_where(is_x, x, vec_log(sum) * (x / added));
}
