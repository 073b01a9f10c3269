// One vector type over AVX-512, AVX2, NEON and plain C.
//
// Arithmetic is written with ordinary operators. Masks combine with &, | and ^.
#pragma once

#include <stdint.h>
#include <string.h>

#include "target.h"

#if defined(ACC_NEON)
#include <arm_neon.h>
#endif

#if defined(ACC_AVX512) || defined(ACC_AVX2)
#if defined(__clang__) || __GNUC__ > 15
#include <immintrin.h>
#else  // reading all of it would take longer than compiling most models does
// clang-format off
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#ifdef ACC_AVX512
#include <avx512fintrin.h>
#endif
// clang-format on
#endif
#endif

#if defined(ACC_EMULATED)  // by the tests, which would wait minutes for the compiler
#define INLINE static __attribute__((noinline, unused))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

// Stops the compiler from loading a vector again for each use, which it takes to be free.
#if (defined(ACC_AVX512) || defined(ACC_AVX2)) && !defined(ACC_EMULATED)
#define KEEP_IN_A_REGISTER(v) __asm__("" : "+v"(v))
#else
#define KEEP_IN_A_REGISTER(v)
#endif

// One of x86's instructions that add to a sum. gcc 12 would copy the sum around its intrinsic.
#if defined(ACC_EMULATED)
#define ACCUMULATE(op, sum, a, b) sum = (__typeof__(sum))emulated_##op(sum, a, b)
#elif defined(ACC_AVX512)
#define ACCUMULATE(op, sum, a, b) __asm__(#op " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(ACC_AVX2)
#define ACCUMULATE(op, sum, a, b) __asm__("%{vex%} " #op " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t vec_int __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));

// f(0), f(1) and so on, for each lane.
#if LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define EACH_LANE(f)                                                                             \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#endif
#define LANE_NUMBERS ((vec_int){EACH_LANE()})

INLINE vec vec_splat(float x) { return x - (vec){0}; }  // x + 0 would lose the sign of -0
INLINE vec vec_load(const float *from) { return (vec)(*(const unaligned_vec *)from); }
INLINE void vec_store(float *to, vec v) { *(unaligned_vec *)to = (unaligned_vec)v; }

// Masks. `mask_first` has the first `count` lanes, or all if there are that many.
#if defined(ACC_AVX512)
typedef __mmask16 vec_mask;
INLINE vec_mask vec_eq(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
INLINE vec_mask vec_ne(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }
INLINE vec_mask vec_lt(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
INLINE vec_mask vec_le(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ); }
INLINE vec_mask mask_splat(int x) { return x ? 0xffff : 0; }
INLINE vec_mask mask_first(int64_t count) { return count < LANES ? (1u << count) - 1 : 0xffff; }
INLINE vec vec_where(vec_mask mask, vec yes, vec no) { return _mm512_mask_blend_ps(mask, no, yes); }
#else
typedef vec_int vec_mask;
INLINE vec_mask vec_eq(vec a, vec b) { return a == b; }
INLINE vec_mask vec_ne(vec a, vec b) { return a != b; }
INLINE vec_mask vec_lt(vec a, vec b) { return a < b; }
INLINE vec_mask vec_le(vec a, vec b) { return a <= b; }
INLINE vec_mask mask_splat(int x) { return (vec_mask){0} - (x != 0); }
INLINE vec_mask mask_first(int64_t count) {
  return LANE_NUMBERS < (int32_t)(count < LANES ? count : LANES);
}
INLINE vec vec_where(vec_mask mask, vec yes, vec no) {
#if defined(ACC_AVX2)
  return _mm256_blendv_ps(no, yes, (vec)mask);
#else
  return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
#endif
}
#endif

// Bit i is lane i.
INLINE uint32_t mask_bits(vec_mask mask) {
#if defined(ACC_AVX512)
  return mask;
#elif defined(ACC_AVX2)
  return _mm256_movemask_ps((vec)mask);
#else
  uint32_t bits = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

// The lanes of `mask_first(count)`. Other memory is not touched, and other lanes load as 0.
INLINE vec vec_load_some(const float *from, int64_t count) {
#if defined(ACC_AVX512)
  return _mm512_maskz_loadu_ps(mask_first(count), from);
#elif defined(ACC_AVX2)
  if (__builtin_expect(count >= LANES, 1)) return vec_load(from);
  return _mm256_maskload_ps(from, (__m256i)mask_first(count));
#else
  if (count >= LANES) return vec_load(from);
  vec v = {0};
  for (int lane = 0; lane < count; lane++) v[lane] = from[lane];
  return v;
#endif
}

INLINE void vec_store_some(float *to, vec v, int64_t count) {
#if defined(ACC_AVX512)
  _mm512_mask_storeu_ps(to, mask_first(count), v);
#elif defined(ACC_AVX2)
  if (__builtin_expect(count >= LANES, 1)) return vec_store(to, v);
  _mm256_maskstore_ps(to, (__m256i)mask_first(count), v);
#else
  if (count >= LANES) return vec_store(to, v);
  for (int lane = 0; lane < count; lane++) to[lane] = v[lane];
#endif
}

// a * b + c, whatever the compiler was told about contraction.
INLINE vec vec_fma(vec a, vec b, vec c) {
#if defined(ACC_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(ACC_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(ACC_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Limits by a bound that is not NaN. A NaN in `x` stays: x86 returns its second operand then.
#if defined(ACC_AVX512)
INLINE vec vec_at_least(vec x, vec low) { return _mm512_max_ps(low, x); }
INLINE vec vec_at_most(vec x, vec high) { return _mm512_min_ps(high, x); }
#elif defined(ACC_AVX2)
INLINE vec vec_at_least(vec x, vec low) { return _mm256_max_ps(low, x); }
INLINE vec vec_at_most(vec x, vec high) { return _mm256_min_ps(high, x); }
#elif defined(ACC_NEON)
INLINE vec vec_at_least(vec x, vec low) { return vmaxq_f32(low, x); }
INLINE vec vec_at_most(vec x, vec high) { return vminq_f32(high, x); }
#else
INLINE vec vec_at_least(vec x, vec low) { return vec_where(x < low, low, x); }
INLINE vec vec_at_most(vec x, vec high) { return vec_where(x > high, high, x); }
#endif
INLINE vec vec_clamp(vec x, vec low, vec high) { return vec_at_most(vec_at_least(x, low), high); }

// NaN if either is.
INLINE vec vec_maximum(vec a, vec b) { return vec_where(vec_ne(b, b), b, vec_at_least(a, b)); }
INLINE vec vec_minimum(vec a, vec b) { return vec_where(vec_ne(b, b), b, vec_at_most(a, b)); }

// To the nearest integer, and a tie to the even one.
INLINE vec_int vec_nearest(vec v) {
#if defined(ACC_AVX512)
  return (vec_int)_mm512_cvtps_epi32(v);
#elif defined(ACC_AVX2)
  return (vec_int)_mm256_cvtps_epi32(v);
#elif defined(ACC_NEON)
  return vcvtnq_s32_f32(v);
#else  // for values under 2^22. Unlike `v`, the limited one is no product that an FMA could absorb
  return __builtin_convertvector(vec_at_most(v, vec_splat(0x1p22f)) + 0x1.8p23f - 0x1.8p23f,
                                 vec_int);
#endif
}

// Lane i of the result is lane i ^ distance.
INLINE vec vec_swap(vec v, int distance) {
  const vec_int from = LANE_NUMBERS ^ distance;
#if defined(__clang__)
  vec swapped;
  UNROLL for (int lane = 0; lane < LANES; lane++) swapped[lane] = v[from[lane]];
  return swapped;
#else
  return __builtin_shuffle(v, from);
#endif
}

#if defined(__clang__)
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, EACH_LANE(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (vec_int){EACH_LANE(source)})
#endif
#define FROM_FIRST_HALVES(lane) (lane / 2 + lane % 2 * LANES)
#define FROM_SECOND_HALVES(lane) (FROM_FIRST_HALVES(lane) + LANES / 2)

// Each round of interleaving moves one bit of the row's number into the lane's.
INLINE void vec_transpose(vec rows[LANES]) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vec mixed[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      mixed[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], FROM_FIRST_HALVES);
      mixed[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], FROM_SECOND_HALVES);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
  }
}
