// What generated loops are written in.
//
// A primitive gives the same bits on a scalar as on a lane of a vector, because one loop may look
// for the value that another has found.
#pragma once

#include "storage.h"
#include "team.h"
#include "vecmath.h"

INLINE int64_t acc_clamp(int64_t index, int64_t size) {
  return acc_max(acc_min(index, size - 1), 0);
}

// C's division traps on these two divisors.
INLINE int64_t acc_div(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
INLINE int64_t acc_mod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

INLINE float acc_maximum(float a, float b) { return b != b || a < b ? b : a; }
INLINE float acc_minimum(float a, float b) { return b != b || a > b ? b : a; }

// No instruction, but a loop vectorizer leaves alone a running total that passes through it. gcc
// 12's adds the wrong terms if they are loaded out of order, and none may reorder floats to any
// gain.
#if defined(__x86_64__)
#define KEEP_SCALAR(total) __asm__("" : "+x"(total))
#elif defined(__aarch64__)
#define KEEP_SCALAR(total) __asm__("" : "+w"(total))
#else
#define KEEP_SCALAR(total) __asm__("" : "+g"(total))
#endif

// Long sums are kept in double precision.
typedef struct {
  double __attribute__((vector_size(4 * LANES))) halves[2];
} vec_wide;

INLINE void wide_add(vec_wide *sum, vec v) {
  UNROLL for (int half = 0; half < 2; half++) {
    __typeof__(sum->halves[0]) widened;
    UNROLL for (int lane = 0; lane < LANES / 2; lane++) widened[lane] = v[half * LANES / 2 + lane];
    sum->halves[half] += widened;
  }
}

INLINE vec wide_rounded(const vec_wide *sum) {
  vec v;
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    v[lane] = sum->halves[lane / (LANES / 2)][lane % (LANES / 2)];
  }
  return v;
}

INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }

// All the lanes, joined by `op`.
INLINE float vec_fold(vec (*op)(vec, vec), vec v) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) v =
      op(v, vec_swap(v, 1 << round));
  return v[0];
}
