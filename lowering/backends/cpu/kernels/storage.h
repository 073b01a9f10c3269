// The types that tensors are stored in, each as a vector of 32-bit lanes.
//
// vec_load_T and vec_store_T move a whole vector, and their `_some` forms the first `count` lanes,
// as in vec.h. T is f32, bf16 or f16 for a `vec`, u8, i8, i16 or i32 for a `vec_int`, i64 for a
// `vec_long`, and bool for a `vec_mask`. A store rounds floats to the nearest, and keeps the low
// bits of integers.
#pragma once

#include "longs.h"

#if defined(ACC_AVX2) && defined(__F16C__)
#include <f16cintrin.h>  // vec.h may have read only a part of immintrin.h
#endif

typedef uint16_t packed16 __attribute__((vector_size(2 * LANES)));
typedef uint8_t packed8 __attribute__((vector_size(LANES)));

// Fewer bytes than `limit`, a power of two. A call of memcpy would spill every vector.
INLINE void copy_short(void *to, const void *from, int64_t bytes, const int limit) {
  UNROLL for (int bit = __builtin_ctz(limit) - 1; bit >= 0; bit--) {
    const int64_t piece = 1 << bit, at = bytes & (limit - 2 * piece);
    if (bytes & piece) memcpy((char *)to + at, (const char *)from + at, piece);
  }
}

// The first `count` of a vector's `lanes`. AVX2's masked store is slower than this on Zen.
#define STORE_FIRST(to, v, count, lanes)                                          \
  do {                                                                            \
    typedef __typeof__(v + v) unaligned __attribute__((aligned(1), may_alias));   \
    if (__builtin_expect(count >= lanes, 1)) {                                    \
      *(unaligned *)(to) = v;                                                     \
    } else {                                                                      \
      const __typeof__(v) copy = v; /* so that only this copy needs an address */ \
      copy_short(to, &copy, count *(sizeof v / lanes), sizeof v);                 \
    }                                                                             \
  } while (0)

INLINE void words_store_first(void *to, vec_int v, int64_t count) {
#if defined(ACC_AVX512)
  ints_store(to, v, count);
#else
  STORE_FIRST(to, v, count, LANES);
#endif
}

INLINE vec_long longs_load(const int64_t *from, int64_t count) {
  const int32_t *words = (const int32_t *)from;
  if (__builtin_expect(count >= LANES, 1)) {
    return (vec_long){(longs)ints_load(words, LANES), (longs)ints_load(words + LANES, LANES)};
  }
  const vec_int high =
      2 * count > LANES ? ints_load(words + LANES, 2 * count - LANES) : (vec_int){0};
  return (vec_long){(longs)ints_load(words, 2 * count), (longs)high};
}

INLINE void longs_store(int64_t *to, vec_long v, int64_t count) {
  words_store_first(to, (vec_int)v.low, 2 * count < LANES ? 2 * count : LANES);
  if (2 * count > LANES) words_store_first(to + LANES / 2, (vec_int)v.high, 2 * count - LANES);
}

// Fill `whole` from the first `bytes` of some memory, and with zeros if those are too few.
INLINE void packed_load(void *whole, const int size, const void *from, int64_t bytes) {
  if (__builtin_expect(bytes >= size, 1)) {
    memcpy(whole, from, size);
    return;
  }
#if defined(ACC_AVX512) && defined(__AVX512BW__)
  const __v64qi some = __builtin_ia32_loaddquqi512_mask(from, (__v64qi){0}, (1ull << bytes) - 1);
#else
  char some[2 * LANES] = {0};
  copy_short(some, from, bytes, size);
#endif
  memcpy(whole, &some, size);
}

INLINE packed8 packed8_load(const void *from, int64_t count) {
  packed8 items;
  packed_load(&items, sizeof items, from, count);
  return items;
}

INLINE packed16 packed16_load(const void *from, int64_t count) {
  packed16 items;
  packed_load(&items, sizeof items, from, 2 * count);
  return items;
}

// gcc's own conversions go through every width between, or take a lane at a time.
#if defined(ACC_AVX512)
INLINE vec_int from_packed8(packed8 v) { return (vec_int)_mm512_cvtepu8_epi32((__m128i)v); }
INLINE vec_int from_packed16(packed16 v) { return (vec_int)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE packed8 to_packed8(vec_int v) { return (packed8)_mm512_cvtepi32_epi8((__m512i)v); }
INLINE packed16 to_packed16(vec_int v) { return (packed16)_mm512_cvtepi32_epi16((__m512i)v); }
#elif defined(ACC_AVX2)
INLINE vec_int from_packed8(packed8 v) {
  return (vec_int)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v));
}
INLINE vec_int from_packed16(packed16 v) { return (vec_int)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE packed8 to_packed8(vec_int v) {
  const __m256i both = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(both), high = _mm256_extracti128_si256(both, 1);
  return (packed8)_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high));
}
INLINE packed16 to_packed16(vec_int v) {
  const __m256i both = (__m256i)(v & 0xffff);
  return (packed16)_mm_packus_epi32(_mm256_castsi256_si128(both),
                                    _mm256_extracti128_si256(both, 1));
}
#else
INLINE vec_int from_packed8(packed8 v) { return __builtin_convertvector(v, vec_int); }
INLINE vec_int from_packed16(packed16 v) { return __builtin_convertvector(v, vec_int); }
INLINE packed8 to_packed8(vec_int v) { return __builtin_convertvector(v, packed8); }
INLINE packed16 to_packed16(vec_int v) { return __builtin_convertvector(v, packed16); }
#endif

INLINE void low_bytes_store(void *to, vec_int v, int64_t count) {
#if defined(ACC_AVX512)
  if (count < LANES) return _mm512_mask_cvtepi32_storeu_epi8(to, mask_first(count), (__m512i)v);
#endif
  const packed8 bytes = to_packed8(v);
  STORE_FIRST(to, bytes, count, LANES);
}

INLINE void packed16_store(void *to, packed16 items, int64_t count) {
#if defined(ACC_AVX512)
  if (count < LANES) {
    return _mm512_mask_cvtepi32_storeu_epi16(to, mask_first(count), (__m512i)from_packed16(items));
  }
#endif
  STORE_FIRST(to, items, count, LANES);
}

// x86's own instruction would flush subnormal numbers, which torch keeps.
INLINE vec vec_as_bf16(vec x) {
  const vec_bits bits = (vec_bits)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
  return vec_where(vec_ne(x, x), vec_splat(__builtin_nanf("")), (vec)(nearest & 0xffff0000));
}
INLINE vec from_bf16(packed16 v) { return (vec)((vec_bits)from_packed16(v) << 16); }
INLINE packed16 to_bf16(vec x) { return to_packed16((vec_int)((vec_bits)vec_as_bf16(x) >> 16)); }

#if defined(ACC_AVX512)
INLINE vec from_f16(packed16 v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE packed16 to_f16(vec x) { return (packed16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(ACC_AVX2) && defined(__F16C__)
INLINE vec from_f16(packed16 v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE packed16 to_f16(vec x) { return (packed16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(ACC_NEON)
INLINE vec from_f16(packed16 v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE packed16 to_f16(vec x) { return (packed16)vcvt_f16_f32(x); }
#else
#define F16_INFINITY 0x7c00
#define F16_REBIAS (112 << 10)  // float32's exponent bias, less float16's, in the latter's place

INLINE vec from_f16(packed16 v) {
  const vec_int bits = from_packed16(v), size = bits & 0x7fff;
  const vec_int rebias = ints_where(ints_lt(size, ints_splat(F16_INFINITY)), ints_splat(F16_REBIAS),
                                    ints_splat(2 * F16_REBIAS));
  const vec x = vec_where(ints_lt(size, ints_splat(1 << 10)), ints_to_floats(size) * 0x1p-24f,
                          (vec)((size + rebias) << 13));
  return (vec)((vec_bits)x | (vec_bits)(bits & 0x8000) << 16);
}

INLINE packed16 to_f16(vec x) {
  const vec_bits size = (vec_bits)x & 0x7fffffff;
  const vec_int normal = (vec_int)((size + 0xfff + (size >> 13 & 1)) >> 13) - F16_REBIAS;
  // The last place of 0.5 is that of float16's subnormal numbers.
  const vec_int subnormal = (vec_int)((vec)size + 0.5f) - (vec_int)vec_splat(0.5f);
  const vec_int number = ints_where(vec_lt((vec)size, vec_splat(0x1p-14f)), subnormal,
                                    ints_minimum(normal, ints_splat(F16_INFINITY)));
  const vec_int sign = (vec_int)((vec_bits)x >> 16 & 0x8000);
  return to_packed16(ints_where(vec_ne(x, x), ints_splat(0x7e00), number) | sign);
}
#endif
INLINE vec vec_as_f16(vec x) { return from_f16(to_f16(x)); }

// The low bits of each lane, as a number of that type.
INLINE vec_int vec_as_u8(vec_int v) { return v & 0xff; }
INLINE vec_int vec_as_i8(vec_int v) { return (vec_int)((vec_bits)v << 24) >> 24; }
INLINE vec_int vec_as_i16(vec_int v) { return (vec_int)((vec_bits)v << 16) >> 16; }

// `load` reads `count` items at `from`, and `store` writes as many lanes of `v` at `to`.
#define STORAGE(T, item, vector, load, store)                                               \
  INLINE vector vec_load_##T##_some(const item *from, int64_t count) { return load; }       \
  INLINE void vec_store_##T##_some(item *to, vector v, int64_t count) { store; }            \
  INLINE vector vec_load_##T(const item *from) { return vec_load_##T##_some(from, LANES); } \
  INLINE void vec_store_##T(item *to, vector v) { vec_store_##T##_some(to, v, LANES); }

STORAGE(f32, float, vec, vec_load_some(from, count), words_store_first(to, (vec_int)v, count))
STORAGE(bf16, uint16_t, vec, from_bf16(packed16_load(from, count)),
        packed16_store(to, to_bf16(v), count))
STORAGE(f16, uint16_t, vec, from_f16(packed16_load(from, count)),
        packed16_store(to, to_f16(v), count))
STORAGE(u8, uint8_t, vec_int, from_packed8(packed8_load(from, count)),
        low_bytes_store(to, v, count))
STORAGE(i8, int8_t, vec_int, vec_as_i8(from_packed8(packed8_load(from, count))),
        low_bytes_store(to, v, count))
STORAGE(i16, int16_t, vec_int, vec_as_i16(from_packed16(packed16_load(from, count))),
        packed16_store(to, to_packed16(v), count))
STORAGE(i32, int32_t, vec_int, ints_load(from, count), words_store_first(to, v, count))
STORAGE(i64, int64_t, vec_long, longs_load(from, count), longs_store(to, v, count))
STORAGE(bool, uint8_t, vec_mask, ints_ne(vec_load_u8_some(from, count), (vec_int){0}),
        low_bytes_store(to, mask_to_ints(v), count))

// The same conversions, of one value.
INLINE float float_from_bf16(uint16_t bits) {
  const union {
    uint32_t bits;
    float value;
  } both = {(uint32_t)bits << 16};
  return both.value;
}
INLINE float float_from_f16(uint16_t bits) { return from_f16((packed16){bits})[0]; }
INLINE uint16_t float_to_bf16(float x) { return to_bf16(vec_splat(x))[0]; }
INLINE uint16_t float_to_f16(float x) { return to_f16(vec_splat(x))[0]; }
