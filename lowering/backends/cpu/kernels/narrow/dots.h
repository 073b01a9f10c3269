// Words of 32 bits that hold four bytes or two bf16 values, and the dot products of their vectors.
#pragma once

#if defined(__AVX512F__)
#include <immintrin.h>  // before vec.h, which reads only a part of it
#endif

#include "../storage.h"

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

INLINE vec_bits words_load(const word *from) { return (vec_bits)(*(const unaligned_words *)from); }
INLINE void words_store(word *to, vec_bits v) { *(unaligned_words *)to = (unaligned_words)v; }
INLINE vec_bits words_splat(uint32_t x) { return x + (vec_bits){0}; }

// A sum of unsigned weights times signed activations is made in runs of RUN_LINES words. It starts
// from `run_start` of what the activations in the low and the high halves of those words add up to.
// `dot_int8` adds a word to it, and `run_total` gives its exact value, times a multiplier.
#if defined(ACC_VNNI) || (defined(ACC_NEON) && defined(__ARM_FEATURE_DOTPROD))
#define RUN_LINES 16
INLINE word run_multiplier(uint32_t multiplier) { return multiplier; }
INLINE vec_bits run_total(vec_bits sum, vec_bits multiplier) { return sum * multiplier; }
#if defined(ACC_VNNI)
INLINE word run_start(int32_t low, int32_t high) { return -128 * (low + high); }
INLINE vec_bits dot_int8(vec_bits sum, vec_bits w, vec_bits x) {
  ACCUMULATE(vpdpbusd, sum, w, x);
  return sum;
}
#else
INLINE word run_start(int32_t low, int32_t high) { return 0; }
INLINE vec_bits dot_int8(vec_bits sum, vec_bits w, vec_bits x) {
  return (vec_bits)vdotq_s32((int32x4_t)sum, (int8x16_t)(w ^ 0x80808080), (int8x16_t)x);
}
#endif

#else
// Each half of a lane keeps a sum of its own, which takes two instructions a word and not three.
// The encodings bound the norms of its 16 weights and 16 activations, so that although it may wrap
// on the way, it ends within 16 bits. Two activations add up to 128 at most, so no pair saturates.
#define RUN_LINES 8
#if defined(ACC_AVX512) && defined(__AVX512BW__)
#define X86_PAIRS(op, a, b) (vec_bits) _mm512_##op##_epi16((__m512i)a, (__m512i)b)
#elif defined(ACC_AVX2)
#define X86_PAIRS(op, a, b) (vec_bits) _mm256_##op##_epi16((__m256i)a, (__m256i)b)
#endif

INLINE word run_multiplier(uint32_t multiplier) { return multiplier * 0x10001; }
INLINE word run_start(int32_t low, int32_t high) {
  return (uint16_t)(-128 * low) | (uint32_t)(-128 * high) << 16;
}

INLINE vec_bits dot_int8(vec_bits sum, vec_bits w, vec_bits x) {
#if defined(X86_PAIRS)
  const vec_half_bits pairs = (vec_half_bits)X86_PAIRS(maddubs, w, x);
#else
  const vec_half_bits even = (vec_half_bits)((vec_halves)((vec_half_bits)x << 8) >> 8),
                      odd = (vec_half_bits)((vec_halves)x >> 8),
                      pairs = ((vec_half_bits)w & 0xff) * even + ((vec_half_bits)w >> 8) * odd;
#endif
  vec_half_bits halves = (vec_half_bits)sum + pairs;
  KEEP_IN_A_REGISTER(halves);
  return (vec_bits)halves;
}

// The two products of each lane's signed halves, added.
INLINE vec_bits dot_halves(vec_bits a, vec_bits b) {
#if defined(X86_PAIRS)
  return X86_PAIRS(madd, a, b);
#else
  const vec_int x = (vec_int)a, y = (vec_int)b;
  return (vec_bits)(vec_as_i16(x) * vec_as_i16(y)) + (vec_bits)((x >> 16) * (y >> 16));
#endif
}

INLINE vec_bits run_total(vec_bits sum, vec_bits multiplier) { return dot_halves(sum, multiplier); }
#endif
