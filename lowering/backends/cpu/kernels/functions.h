// The functions that only generated loops use, beside those of vecmath.h and on the same terms.
//
// Lanes whose arguments are too large for a formula go to libm, one at a time.
#pragma once

#include "doubles.h"
#include "longs.h"
#include "vecmath.h"

#define PI 3.14159265f
#define PI_REST -8.74227766e-8f  // what the float lacks
#define SIGN_BIT 0x80000000u

INLINE vec_bits sign_of(vec x) { return (vec_bits)x & SIGN_BIT; }
INLINE vec flipped(vec x, vec_bits sign) { return (vec)((vec_bits)x ^ sign); }
INLINE vec_mask has_sign(vec x) { return ints_lt((vec_int)x, ints_splat(0)); }

// x + x^3 P(x^2), which is 0 of the wrong sign at -0.
#define ODD_SERIES(x, ...) vec_fma(x *(x * x), POLYNOMIAL(x *x, __VA_ARGS__), x)

static __attribute__((noinline, unused)) vec mended(vec result, vec_mask where, vec x, vec y,
                                                    float (*function)(float, float)) {
  const vec_int is_wrong = mask_to_bits(where);
  for (int lane = 0; lane < LANES; lane++) {
    if (is_wrong[lane]) result[lane] = function(x[lane], y[lane]);
  }
  return result;
}

// Return `result`, but `function` of x and y in the lanes of `is_wrong`.
#define RETURN_MENDED(result, is_wrong, x, y, function) \
  return __builtin_expect(mask_any(is_wrong), 0) ? mended(result, is_wrong, x, y, function) : result

#if defined(ACC_AVX512)
#define ROUNDING(name, mode, on_neon) \
  INLINE vec vec_##name(vec x) { return _mm512_roundscale_ps(x, mode | _MM_FROUND_NO_EXC); }
#elif defined(ACC_AVX2)
#define ROUNDING(name, mode, on_neon) \
  INLINE vec vec_##name(vec x) { return _mm256_round_ps(x, mode | _MM_FROUND_NO_EXC); }
#elif defined(ACC_NEON)
#define ROUNDING(name, mode, on_neon) \
  INLINE vec vec_##name(vec x) { return on_neon(x); }
#else
#define ROUNDING(name, mode, on_neon)                                                \
  INLINE vec vec_##name(vec x) {                                                     \
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_##name##f(x[lane]); \
    return x;                                                                        \
  }
#endif
ROUNDING(floor, _MM_FROUND_TO_NEG_INF, vrndmq_f32)
ROUNDING(ceil, _MM_FROUND_TO_POS_INF, vrndpq_f32)
ROUNDING(trunc, _MM_FROUND_TO_ZERO, vrndq_f32)
ROUNDING(nearbyint, _MM_FROUND_TO_NEAREST_INT, vrndnq_f32)

static inline float libm_fmod(float x, float y) { return __builtin_fmodf(x, y); }

// Exact. The rounded quotient is right or one too large, and either remainder is a float.
INLINE vec vec_fmod(vec x, vec y) {
  const vec a = vec_abs(x), b = vec_abs(y), whole = vec_trunc(a / b),
            rest = vec_fused(-whole, b, a);
  const vec result =
      flipped(vec_abs(vec_where(vec_lt(rest, (vec){0}), rest + b, rest)), sign_of(x));
  const vec_mask is_wrong = ~(vec_lt(whole, vec_splat(0x1p23f)) & vec_eq(rest, rest));
  RETURN_MENDED(result, is_wrong, x, y, libm_fmod);
}

// Towards zero. A divisor of 0 gives any number.
INLINE vec_int ints_div(vec_int a, vec_int b) {
  typedef double whole_vector __attribute__((vector_size(8 * LANES)));
  const vec_mask is_small = ints_le(b, ints_splat(1)) & ints_le(ints_splat(-1), b);
  const vec_int divisor = ints_where(is_small, ints_splat(1), b);
  const whole_vector ratio =
      __builtin_convertvector(a, whole_vector) / __builtin_convertvector(divisor, whole_vector);
  return ints_where(is_small, a * b, __builtin_convertvector(ratio, vec_int));
}
INLINE vec_int ints_fmod(vec_int a, vec_int b) { return a - ints_div(a, b) * b; }

// exp(x) - 1 = 2^n (exp(r) - 1) + (2^n - 1), at half the scale, since n may be 128.
INLINE vec vec_expm1(vec x) {
  const ln2_multiple p = less_ln2(vec_clamp(x, vec_splat(-20), vec_splat(89)));
  const vec series =
      POLYNOMIAL(p.rest, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870724f);
  const vec near = vec_fma(p.rest * p.rest, series, p.rest);
  const vec half = (vec)(((vec_bits)p.rounded + 126) << 23);
  const vec far = 2.0f * vec_fma(half, near, half - 0.5f);
  return flipped(vec_abs(vec_where(vec_eq(p.count, (vec){0}), near, far)), sign_of(x));
}

// exp(|x|) / 2, which is finite a little further than exp is.
INLINE vec half_exp(vec x) { return exp_in_range(vec_at_most(vec_abs(x), vec_splat(90)), -1); }

INLINE vec vec_cosh(vec x) {
  const vec half = half_exp(x);
  return half + 0.25f / half;
}

INLINE vec vec_sinh(vec x) {
  const vec a = vec_abs(x), half = half_exp(x);
  const vec near = ODD_SERIES(a, 0.16666716f, 0.008330274f, 0.00020372833f);
  return flipped(vec_where(vec_lt(a, vec_splat(1)), near, half - 0.25f / half), sign_of(x));
}

INLINE vec vec_log2(vec x) {
  const binary_form p = binary_form_of(x);
  return log_or_special(x, vec_fma(log_near_one(p.mantissa), vec_splat(1.44269504f), p.exponent));
}

INLINE vec vec_log10(vec x) {
  const binary_form p = binary_form_of(x);
  const vec small =
      vec_fma(log_near_one(p.mantissa), vec_splat(0.434294482f), p.exponent * -1.4320989e-8f);
  return log_or_special(x, vec_fused(p.exponent, vec_splat(0.30103001f), small));
}

INLINE doubles doubles_fma(doubles a, doubles b, double c) {
#if defined(ACC_AVX512)
  return _mm512_fmadd_pd(a, b, c - (doubles){0});
#elif defined(ACC_AVX2)
  return _mm256_fmadd_pd(a, b, c - (doubles){0});
#else
  return a * b + c;
#endif
}

INLINE doubles doubles_polynomial(doubles x, const double *coefficients, const int count) {
  doubles sum = coefficients[count - 1] - (doubles){0};
  UNROLL for (int i = count - 2; i >= 0; i--) sum = doubles_fma(sum, x, coefficients[i]);
  return sum;
}

INLINE doubles doubles_log2(doubles mantissa, doubles exponent) {
  const double series[] = {2.88539008179, 0.9617966732583, 0.5770835997889, 0.4116718796664,
                           0.3407449288857};
  const doubles s = (mantissa - 1) / (mantissa + 1);
  return s * doubles_polynomial(s * s, series, 5) + exponent;
}

// For x within 1000 of 0.
INLINE doubles doubles_exp2(doubles x) {
  const double series[] = {1,
                           0.6931471807045,
                           0.2402265106657,
                           0.05550410365976,
                           0.009618038131421,
                           0.001333393506685,
                           0.0001546675648855,
                           1.51961541156e-05};
  const doubles rounded = x + 0x1.8p52;
  return (doubles)((long_bits)doubles_polynomial(x - (rounded - 0x1.8p52), series, 8) +
                   ((long_bits)rounded << 52));
}

// In double precision, so that a result which is a float comes out as that float.
INLINE vec vec_pow(vec x, vec y) {
  const vec a = vec_abs(x), zero = {0}, one = vec_splat(1);
  const binary_form p = binary_form_of(a);
  const vec_wide m = wide_of(p.mantissa), n = wide_of(p.exponent), factor = wide_of(y);
  const vec_wide log = {doubles_log2(m.low, n.low) * factor.low,
                        doubles_log2(m.high, n.high) * factor.high};
  const vec finite = wide_rounded((vec_wide){doubles_exp2(log.low), doubles_exp2(log.high)});

  const vec rough = log_or_special(a, p.exponent + (p.mantissa - 1.0f)) * y;  // within twice `log`
  const vec extreme = vec_where(vec_lt(rough, zero), zero, rough * INF);
  vec size = vec_where(vec_lt(vec_abs(rough), vec_splat(300)), finite, extreme);
  size = vec_where(vec_eq(y, zero) | vec_eq(x, one), one, size);
  if (!mask_any(has_sign(x))) return size;

  const vec_mask is_whole = vec_eq(vec_trunc(y), y);
  const vec_mask is_odd = is_whole & vec_ne(vec_trunc(y * 0.5f), y * 0.5f);
  const vec_mask is_complex = ~is_whole & vec_lt(x, zero) & vec_lt(a, vec_splat(INF));
  size = vec_where(vec_eq(a, one) & is_whole, one, size);
  size = vec_where(is_odd, flipped(size, sign_of(x)), size);
  return vec_where(is_complex, vec_splat(__builtin_nanf("")), size);
}

static inline float libm_sin(float x, float unused) { return __builtin_sinf(x); }
static inline float libm_cos(float x, float unused) { return __builtin_cosf(x); }
static inline float libm_tan(float x, float unused) { return __builtin_tanf(x); }

// Up to there, three floats hold enough of pi, and the series reach past an inexact count of turns.
INLINE vec_mask is_many_turns(vec size) { return vec_lt(vec_splat(0x1p19f), size); }

INLINE vec less_pi(vec x, vec count) {
  x = vec_fused(count, vec_splat(-0x1.921fb6p1f), x);
  x = vec_fused(count, vec_splat(0x1.777a5cp-24f), x);
  return vec_fused(count, vec_splat(0x1.ee59dap-49f), x);
}

// (-1)^n sin(x - (n + shift) pi), for the nearest whole n.
INLINE vec shifted_sine(vec x, const float shift) {
  const vec rounded = vec_fma(x, vec_splat(1 / PI), vec_splat(-shift)) + ROUNDER;
  const vec r = less_pi(x, rounded - ROUNDER + shift);
  const vec sine =
      ODD_SERIES(r, -0.16666667f, 0.008333348f, -0.00019842504f, 2.7589565e-06f, -2.4762125e-08f);
  return flipped(sine, (vec_bits)rounded << 31);
}

INLINE vec vec_sin(vec x) {
  const vec a = vec_abs(x), result = flipped(shifted_sine(a, 0), sign_of(x));
  RETURN_MENDED(result, is_many_turns(a), x, x, libm_sin);
}

INLINE vec vec_cos(vec x) {
  const vec a = vec_abs(x), result = shifted_sine(a, -0.5f);
  RETURN_MENDED(result, is_many_turns(a), x, x, libm_cos);
}

INLINE vec vec_tan(vec x) {
  const vec a = vec_abs(x), rounded = vec_fma(a, vec_splat(2 / PI), vec_splat(ROUNDER));
  const vec r = less_pi(a, (rounded - ROUNDER) * 0.5f);
  const vec near = ODD_SERIES(r, 0.33333376f, 0.13331786f, 0.05415637f, 0.020799315f, 0.012048522f,
                              -0.0013990776f, 0.0050869538f);
  const vec_mask is_odd = has_sign((vec)((vec_bits)rounded << 31));
  const vec result = flipped(vec_where(is_odd, -1.0f / near, near), sign_of(x));
  RETURN_MENDED(result, is_many_turns(a), x, x, libm_tan);
}

// turns * pi - angle
INLINE vec short_of(const float turns, vec angle) { return turns * PI - (angle - turns * PI_REST); }

INLINE vec vec_atan2(vec y, vec x) {
  const vec a = vec_abs(y), b = vec_abs(x);
  const vec_mask is_steep = vec_lt(b, a);
  const vec slope = vec_where(is_steep, b, a) / vec_where(is_steep, a, b);
  const vec of_equals = vec_where(vec_eq(a, (vec){0}), a, vec_splat(1));  // 0 / 0, or inf / inf
  const vec r = vec_where(vec_eq(a, b), of_equals, slope);
  vec angle = ODD_SERIES(r, -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f, -0.075519934f,
                         0.043209426f, -0.01636652f, 0.0029203598f);
  angle = vec_where(is_steep, short_of(0.5f, angle), angle);
  return flipped(vec_where(has_sign(x), short_of(1, angle), angle), sign_of(y));
}

INLINE vec vec_atan(vec x) { return vec_atan2(x, vec_splat(1)); }

// asin |x| where `is_near`, and elsewhere acos |x| = 2 asin(sqrt((1 - |x|) / 2)).
INLINE vec smaller_angle(vec x, vec_mask is_near) {
  const vec a = vec_abs(x), square = vec_where(is_near, a * a, 0.5f - 0.5f * a);
  const vec r = vec_where(is_near, a, 2.0f * vec_sqrt(square));
  const vec series =
      POLYNOMIAL(square, 0.16666752f, 0.074953094f, 0.04546915f, 0.024184778f, 0.042158306f);
  return vec_fma(r * square, series, r);
}

INLINE vec vec_asin(vec x) {
  const vec_mask is_near = vec_le(vec_abs(x), vec_splat(0.5f));
  const vec angle = smaller_angle(x, is_near);
  return flipped(vec_where(is_near, angle, short_of(0.5f, angle)), sign_of(x));
}

INLINE vec vec_acos(vec x) {
  const vec_mask is_near = vec_le(vec_abs(x), vec_splat(0.5f));
  const vec angle = smaller_angle(x, is_near);
  const vec far = vec_where(has_sign(x), short_of(1, angle), angle);
  return vec_where(is_near, short_of(0.5f, flipped(angle, sign_of(x))), far);
}
