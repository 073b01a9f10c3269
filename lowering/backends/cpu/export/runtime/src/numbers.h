// Python's arithmetic. Each function sets `*overflow` where Python would raise, or would give what
// the result's type cannot hold.
#pragma once

#include <math.h>

#include "../kernels/program.h"

static inline int64_t acc_checked_sub(int64_t a, int64_t b, int *overflow) {
  *overflow |= __builtin_sub_overflow(a, b, &a);
  return a;
}

static inline int64_t acc_checked_floordiv(int64_t a, int64_t b, int *overflow) {
  *overflow |= b == 0;
  return b == -1 ? acc_checked_sub(0, a, overflow) : acc_floordiv(a, b);
}

static inline int64_t acc_checked_mod(int64_t a, int64_t b, int *overflow) {
  *overflow |= b == 0;
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline int64_t acc_checked_pow(int64_t base, int64_t exponent, int *overflow) {
  *overflow |= exponent < 0;
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2) result = acc_checked_mul(result, base, overflow);
    if (exponent > 1) base = acc_checked_mul(base, base, overflow);
  }
  return result;
}

static inline int64_t acc_checked_lshift(int64_t a, int64_t bits, int *overflow) {
  return acc_checked_mul(a, acc_checked_pow(2, bits, overflow), overflow);
}

static inline int64_t acc_checked_rshift(int64_t a, int64_t bits, int *overflow) {
  *overflow |= bits < 0;
  return a >> acc_max(acc_min(bits, 63), 0);
}

static inline double acc_true_divide(double a, double b, int *overflow) {
  *overflow |= b == 0;
  return b ? a / b : 0;
}

static inline double acc_remainder(double a, double b, int *overflow) {
  *overflow |= b == 0;
  const double rest = fmod(a, b);
  return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline double acc_floor_divide(double a, double b, int *overflow) {
  const double rest = fmod(a, b), whole = nearbyint(acc_true_divide(a - rest, b, overflow));
  return rest != 0 && (rest < 0) != (b < 0) ? whole - 1 : whole;
}

static inline double acc_power(double a, double b, int *overflow) {
  const double result = pow(a, b);
  *overflow |= isfinite(a) && isfinite(b) && !isfinite(result);
  return result;
}

static inline int64_t acc_whole(double x, int *overflow) {
  const int fits = x >= -0x1p63 && x < 0x1p63;
  *overflow |= !fits;
  return fits ? (int64_t)x : 0;
}
