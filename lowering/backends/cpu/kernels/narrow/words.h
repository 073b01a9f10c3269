// Words of 32 bits that hold four int8 or two bf16 values, and the dot products of their vectors.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>  // before vec.h, which reads only a part of it
#endif

#include "../vec.h"

// In the forms that are there to be checked, a copy of each function in each tile takes a minute to
// compile.
#if !defined(__OPTIMIZE__) || defined(ACC_PORTABLE_LANES)
#undef INLINE
#define INLINE static __attribute__((noinline, unused))
#endif

typedef uint32_t word __attribute__((may_alias));
typedef uint32_t unaligned_words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t vec_halves __attribute__((vector_size(4 * LANES)));
typedef uint16_t vec_half_bits __attribute__((vector_size(4 * LANES)));
typedef uint8_t vec_bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t half_a_lane __attribute__((vector_size(2 * LANES)));
typedef uint8_t byte_a_lane __attribute__((vector_size(LANES)));

INLINE vec_bits words_load(const word *from) { return (vec_bits)(*(const unaligned_words *)from); }
INLINE void words_store(word *to, vec_bits v) { *(unaligned_words *)to = (unaligned_words)v; }
INLINE vec_bits words_splat(uint32_t x) { return x + (vec_bits){0}; }

// The low byte of each lane.
INLINE void bytes_store(uint8_t *to, vec_int v) {
#if defined(ACC_AVX2)  // gcc would take them one at a time
  const __m256i both = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
#else
  const byte_a_lane bytes = __builtin_convertvector(v, byte_a_lane);
#endif
  memcpy(to, &bytes, LANES);
}

INLINE vec_halves even_bytes(vec_bits v) { return (vec_halves)((vec_half_bits)v << 8) >> 8; }
INLINE vec_halves odd_bytes(vec_bits v) { return (vec_halves)v >> 8; }

// Add to each lane the four products of its bytes, exactly, and wrapping. The weights `w` are
// within +-127, and so are the activations `x` before INT8_OFFSET is added to them.
//
// TILE_ROWS leaves the registers that a form needs for itself.
#if defined(ACC_VNNI)
#define INT8_OFFSET 128
#define TILE_ROWS 6
INLINE vec_bits dot_int8(vec_bits sum, vec_bits x, vec_bits w) {
  ACCUMULATE(vpdpbusd, sum, x, w);
  return sum;
}
#elif defined(ACC_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define INT8_OFFSET 0
#define TILE_ROWS 6
INLINE vec_bits dot_int8(vec_bits sum, vec_bits x, vec_bits w) {
  return (vec_bits)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
}
#else
#define INT8_OFFSET 0
#define TILE_ROWS 4
// Two products are at most 2 * 127 * 127, so their sum fits 16 bits, and nothing saturates.
INLINE vec_bits dot_int8(vec_bits sum, vec_bits x, vec_bits w) {
#if defined(ACC_AVX512) && defined(__AVX512BW__)
  sum += (vec_bits)_mm512_madd_epi16((__m512i)even_bytes(x), (__m512i)even_bytes(w));
  sum += (vec_bits)_mm512_madd_epi16((__m512i)odd_bytes(x), (__m512i)odd_bytes(w));
  KEEP_IN_A_REGISTER(sum);
#elif defined(ACC_AVX2)
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)x), _mm256_sign_epi8((__m256i)w, (__m256i)x));
  sum += (vec_bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  KEEP_IN_A_REGISTER(sum);
#elif defined(ACC_NEON)
  const int8x16_t a = (int8x16_t)x, b = (int8x16_t)w;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  sum = (vec_bits)vpadalq_s16((int32x4_t)sum, pairs);
#else
  const vec_bits pairs = (vec_bits)(even_bytes(x) * even_bytes(w) + odd_bytes(x) * odd_bytes(w));
  sum += (vec_bits)((vec_int)(pairs << 16) >> 16) + (vec_bits)((vec_int)pairs >> 16);
#endif
  return sum;
}
#endif

// Add to each lane, which is a float, the two products of its halves.
INLINE vec_bits dot_bf16(vec_bits sum, vec_bits x, vec_bits w) {
#if defined(ACC_BF16)
  ACCUMULATE(vdpbf16ps, sum, x, w);
  return sum;
#else
  const vec high = vec_fma((vec)(x & 0xffff0000), (vec)(w & 0xffff0000), (vec)sum);
  return (vec_bits)vec_fma((vec)(x << 16), (vec)(w << 16), high);
#endif
}
