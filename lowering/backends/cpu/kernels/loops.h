// What generated loops are written in.
//
// A primitive gives the same bits on a scalar as on a lane of a vector, because one loop may look
// for the value that another has found.
#pragma once

#include "bytes.h"
#include "functions.h"
#include "strided.h"
#include "team.h"

INLINE int64_t acc_clamp(int64_t index, int64_t size) {
  if (__builtin_expect_with_probability((uint64_t)index < (uint64_t)size, 1, 0.999)) return index;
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

INLINE vec vec_add(vec a, vec b) { return a + b; }
INLINE vec vec_mul(vec a, vec b) { return a * b; }

// All the lanes, joined by `op`.
INLINE float vec_fold(vec (*op)(vec, vec), vec v) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) v =
      op(v, vec_swap(v, 1 << round));
  return v[0];
}

// Nested loops share out one range of steps. These are the turns of a loop that meet `mine`, where
// each turn has `steps` of them, and the part of `mine` that lies in one turn.
INLINE acc_range acc_turns(acc_range mine, int64_t steps) {
  return (acc_range){mine.begin / steps, acc_ceildiv(mine.end, steps)};
}

INLINE acc_range acc_in_turn(acc_range mine, int64_t steps, int64_t turn) {
  return (acc_range){acc_max(mine.begin - turn * steps, 0),
                     acc_min(mine.end - turn * steps, steps)};
}

// Each run of 256 offsets has one thread to write it, chosen by Fibonacci hashing.
INLINE int acc_owns(const acc_team *team, int64_t offset) {
  const uint32_t hash = (uint64_t)(offset >> 8) * 0x9e3779b9u;
  return (uint64_t)hash * team->count >> 32 == (uint64_t)team->index;
}
