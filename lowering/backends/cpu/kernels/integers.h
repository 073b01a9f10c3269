// Vectors of 32-bit integers, beside vec.h's floats and with the same masks.
#pragma once

#include "vec.h"

INLINE vec_int ints_splat(int32_t x) { return x + (vec_int){0}; }

// The lanes of `mask_first(count)`, as `vec_load_some` and `vec_store_some` move them.
INLINE vec_int ints_load(const int32_t *from, int64_t count) {
  vec_int v = {0};
  if (count >= LANES) {
    memcpy(&v, from, sizeof v);
    return v;
  }
#if defined(ACC_AVX512) || defined(ACC_AVX2)
  return (vec_int)vec_load_some((const float *)from, count);
#else
  memcpy(&v, from, count * sizeof *from);
  return v;
#endif
}

INLINE void ints_store(int32_t *to, vec_int v, int64_t count) {
  if (count >= LANES) {
    memcpy(to, &v, sizeof v);
    return;
  }
#if defined(ACC_AVX512) || defined(ACC_AVX2)
  vec_store_some((float *)to, (vec)v, count);
#else
  memcpy(to, &v, count * sizeof *to);
#endif
}

#if defined(ACC_AVX512)
#define COMPARE_INTS(a, b, sign, predicate) _mm512_cmp_epi32_mask((__m512i)a, (__m512i)b, predicate)
#else
#define COMPARE_INTS(a, b, sign, predicate) (a sign b)
#endif
INLINE vec_mask ints_eq(vec_int a, vec_int b) { return COMPARE_INTS(a, b, ==, _MM_CMPINT_EQ); }
INLINE vec_mask ints_ne(vec_int a, vec_int b) { return COMPARE_INTS(a, b, !=, _MM_CMPINT_NE); }
INLINE vec_mask ints_lt(vec_int a, vec_int b) { return COMPARE_INTS(a, b, <, _MM_CMPINT_LT); }
INLINE vec_mask ints_le(vec_int a, vec_int b) { return COMPARE_INTS(a, b, <=, _MM_CMPINT_LE); }

INLINE vec_int ints_where(vec_mask mask, vec_int yes, vec_int no) {
  return (vec_int)vec_where(mask, (vec)yes, (vec)no);
}

#if defined(ACC_AVX512)
#define X86_INTS(op, a, b) (vec_int) _mm512_##op##_epi32((__m512i)a, (__m512i)b)
#elif defined(ACC_AVX2)
#define X86_INTS(op, a, b) (vec_int) _mm256_##op##_epi32((__m256i)a, (__m256i)b)
#endif
#if defined(X86_INTS)
INLINE vec_int ints_maximum(vec_int a, vec_int b) { return X86_INTS(max, a, b); }
INLINE vec_int ints_minimum(vec_int a, vec_int b) { return X86_INTS(min, a, b); }
#else
INLINE vec_int ints_maximum(vec_int a, vec_int b) { return ints_where(a < b, b, a); }
INLINE vec_int ints_minimum(vec_int a, vec_int b) { return ints_where(a < b, a, b); }
#endif
INLINE vec_int ints_abs(vec_int v) { return ints_maximum(v, (vec_int)(-(vec_bits)v)); }

// Between a mask and lanes of 0 or -1.
#if defined(ACC_AVX512)
INLINE vec_int mask_to_bits(vec_mask mask) {
  return ints_where(mask, ints_splat(-1), (vec_int){0});
}
INLINE vec_mask mask_of_bits(vec_int bits) { return ints_ne(bits, (vec_int){0}); }
#else
INLINE vec_int mask_to_bits(vec_mask mask) { return mask; }
INLINE vec_mask mask_of_bits(vec_int bits) { return bits; }
#endif

INLINE int mask_any(vec_mask mask) {
#if defined(ACC_AVX512)
  return mask != 0;
#elif defined(ACC_AVX2)
  return _mm256_movemask_ps((vec)mask) != 0;
#elif defined(ACC_NEON)
  return vminvq_s32(mask) != 0;
#else
  int32_t any = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) any |= mask[lane];
  return any != 0;
#endif
}

INLINE vec_int mask_to_ints(vec_mask mask) { return mask_to_bits(mask) & 1; }
INLINE vec ints_to_floats(vec_int v) { return __builtin_convertvector(v, vec); }
INLINE vec_int floats_to_ints(vec v) { return __builtin_convertvector(v, vec_int); }  // towards 0
