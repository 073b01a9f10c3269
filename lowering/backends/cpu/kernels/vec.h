// One vector type over AVX-512, AVX2, NEON and plain C, and the register tile that suits each.
//
// Arithmetic is written with ordinary operators; the compiler contracts a * b + c into an FMA.
// Define ACC_PORTABLE_LANES as 4, 8 or 16 to use no intrinsics at all.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(ACC_PORTABLE_LANES)
#define LANES ACC_PORTABLE_LANES
#define TILE_VECTORS 2
#elif defined(__AVX512F__)
#include <immintrin.h>
#define ACC_AVX512
#define LANES 16
#define TILE_VECTORS 4  // 24 accumulators of 32 registers
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define ACC_AVX2
#define LANES 8
#define TILE_VECTORS 2  // 12 accumulators of 16 registers
#elif defined(__aarch64__)
#include <arm_neon.h>
#define ACC_NEON
#define LANES 4
#define TILE_VECTORS 4
#else
#define LANES 4
#define TILE_VECTORS 2
#endif

#define TILE_ROWS 6
#define PANEL (TILE_VECTORS * LANES)  // output channels in one panel of packed weights

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t vec_mask __attribute__((vector_size(4 * LANES)));

INLINE vec vec_splat(float x) { return x - (vec){0}; }  // x + 0 would lose the sign of -0
INLINE vec vec_load(const float *from) { return (vec)*(const unaligned_vec *)from; }
INLINE void vec_store(float *to, vec v) { *(unaligned_vec *)to = (unaligned_vec)v; }

INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
  return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

// The first `count` lanes, or all if there are that many. Other memory is not touched.
INLINE vec vec_load_some(const float *from, int64_t count) {
  if (count >= LANES) return vec_load(from);
#if defined(ACC_AVX512)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
  float lanes[LANES] = {0};
  memcpy(lanes, from, count * sizeof(float));
  return vec_load(lanes);
#endif
}

INLINE void vec_store_some(float *to, vec v, int64_t count) {
  if (count >= LANES) {
    vec_store(to, v);
    return;
  }
#if defined(ACC_AVX512)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  float lanes[LANES];
  vec_store(lanes, v);
  memcpy(to, lanes, count * sizeof(float));
#endif
}

// A NaN in `x` stays NaN. x86's max and min return their second operand if either is NaN.
INLINE vec vec_clamp(vec x, vec low, vec high) {
#if defined(ACC_AVX512)
  return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif defined(ACC_AVX2)
  return _mm256_min_ps(high, _mm256_max_ps(low, x));
#elif defined(ACC_NEON)
  return vminq_f32(high, vmaxq_f32(low, x));
#else
  x = vec_select(x < low, low, x);
  return vec_select(x > high, high, x);
#endif
}

// NaN if either is.
INLINE vec vec_max(vec a, vec b) {
#if defined(ACC_AVX512)
  return _mm512_mask_max_ps(a, _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q), a, b);
#elif defined(ACC_AVX2)
  return _mm256_or_ps(_mm256_max_ps(a, b), _mm256_cmp_ps(a, a, _CMP_UNORD_Q));
#elif defined(ACC_NEON)
  return vmaxq_f32(a, b);
#else
  return vec_select((a > b) | (a != a), a, b);
#endif
}
