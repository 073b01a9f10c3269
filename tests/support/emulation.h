// AVX-512 and AVX-VNNI in plain C, with Intel's results, for processors that have only AVX2.
//
// emulation.py has the compiler read this before each file, and it keeps the compiler's own AVX-512
// headers out. To add an intrinsic, add a line that says what lane `i` of its result is.
#pragma once
#pragma GCC system_header

#define ACC_EMULATED
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED  // gcc's guards
#define _AVX512FINTRIN_H_INCLUDED
#define __IMMINTRIN_H  // clang's
// clang-format off
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#include <f16cintrin.h>
// clang-format on
#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef double __m512d __attribute__((vector_size(64), may_alias));
typedef long long __m512i __attribute__((vector_size(64), may_alias));
typedef short __m512bh __attribute__((vector_size(64), may_alias));
typedef short __m256bh __attribute__((vector_size(32), may_alias));
typedef char __v64qi __attribute__((vector_size(64)));
typedef unsigned char __mmask8;
typedef unsigned short __mmask16;
typedef unsigned __mmask32;
typedef unsigned long long __mmask64;
enum {
  _MM_CMPINT_EQ,
  _MM_CMPINT_LT,
  _MM_CMPINT_LE,
  _MM_CMPINT_NE = 4,
  _MM_CMPINT_NLT,
  _MM_CMPINT_NLE
};

// Inlined, they would take minutes to compile.
#define EMULATED static inline __attribute__((noinline))
#define EACH_(count) for (int i = 0; i < (int)(count); i++)
#define IS_ON_ (k >> i & 1)

// Lane `i` of a vector, as that type.
typedef float any_float __attribute__((may_alias));
typedef int32_t any_int32_t __attribute__((may_alias));
typedef uint32_t any_uint32_t __attribute__((may_alias));
typedef int16_t any_int16_t __attribute__((may_alias));
typedef uint16_t any_uint16_t __attribute__((may_alias));
#define LANE_(type, v, i) (((type *)&(v))[i])
#define F32(v, i) LANE_(any_float, v, i)
#define I32(v, i) LANE_(any_int32_t, v, i)
#define U32(v, i) LANE_(any_uint32_t, v, i)
#define I16(v, i) LANE_(any_int16_t, v, i)
#define U16(v, i) LANE_(any_uint16_t, v, i)
#define I8(v, i) LANE_(int8_t, v, i)
#define U8(v, i) LANE_(uint8_t, v, i)

#define BY_LANE(result, LANE, name, parameters, value)        \
  EMULATED result name parameters {                           \
    result r;                                                 \
    EACH_(sizeof r / sizeof LANE(r, 0)) LANE(r, i) = (value); \
    return r;                                                 \
  }
// For what AVX2 does to each half.
#define BY_HALF(result, half, name, parameters, value) \
  EMULATED result name parameters {                    \
    result r;                                          \
    EACH_(2) LANE_(half, r, i) = (value);              \
    return r;                                          \
  }
#define PS(v) LANE_(__m256, v, i)
#define SI(v) LANE_(__m256i, v, i)
#define FLOATS1(op) BY_HALF(__m512, __m256, _mm512_##op, (__m512 a), _mm256_##op(PS(a)))
#define FLOATS2(op) \
  BY_HALF(__m512, __m256, _mm512_##op, (__m512 a, __m512 b), _mm256_##op(PS(a), PS(b)))
#define FLOATS3(op)                                                    \
  BY_HALF(__m512, __m256, _mm512_##op, (__m512 a, __m512 b, __m512 c), \
          _mm256_##op(PS(a), PS(b), PS(c)))
#define INTS1(op) BY_HALF(__m512i, __m256i, _mm512_##op, (__m512i a), _mm256_##op(SI(a)))
#define INTS2(op) \
  BY_HALF(__m512i, __m256i, _mm512_##op, (__m512i a, __m512i b), _mm256_##op(SI(a), SI(b)))
#define SHIFT(op) BY_HALF(__m512i, __m256i, _mm512_##op, (__m512i a, int n), _mm256_##op(SI(a), n))

// clang-format off
FLOATS1(sqrt_ps) FLOATS2(add_ps) FLOATS2(sub_ps) FLOATS2(mul_ps) FLOATS2(div_ps)
FLOATS2(min_ps) FLOATS2(max_ps) FLOATS2(unpacklo_ps) FLOATS2(unpackhi_ps)
FLOATS3(fmadd_ps) FLOATS3(fmsub_ps) FLOATS3(fnmadd_ps)
INTS1(abs_epi8) INTS1(abs_epi16) INTS1(abs_epi32)
INTS2(add_epi8) INTS2(add_epi16) INTS2(add_epi32) INTS2(sub_epi8) INTS2(sub_epi16) INTS2(sub_epi32)
INTS2(min_epi8) INTS2(min_epu8) INTS2(min_epi16) INTS2(min_epi32) INTS2(min_epu32)
INTS2(max_epi8) INTS2(max_epu8) INTS2(max_epi16) INTS2(max_epi32) INTS2(max_epu32)
INTS2(mullo_epi16) INTS2(mullo_epi32) INTS2(madd_epi16) INTS2(maddubs_epi16) INTS2(sad_epu8)
INTS2(packs_epi16) INTS2(packs_epi32) INTS2(packus_epi16) INTS2(packus_epi32) INTS2(shuffle_epi8)
INTS2(unpacklo_epi8) INTS2(unpacklo_epi16) INTS2(unpacklo_epi32) INTS2(unpacklo_epi64)
INTS2(unpackhi_epi8) INTS2(unpackhi_epi16) INTS2(unpackhi_epi32) INTS2(unpackhi_epi64)
SHIFT(slli_epi16) SHIFT(srli_epi16) SHIFT(srai_epi16) SHIFT(slli_epi32) SHIFT(srli_epi32) SHIFT(srai_epi32)

BY_LANE(__m512, F32, _mm512_set1_ps, (float x), x)
BY_LANE(__m512i, I32, _mm512_set1_epi32, (int x), x)
BY_LANE(__m512i, I16, _mm512_set1_epi16, (short x), x)
BY_LANE(__m512i, I8, _mm512_set1_epi8, (char x), x)
BY_LANE(__m512i, I32, _mm512_broadcast_i32x4, (__m128i a), I32(a, i % 4))
BY_LANE(__m512i, I32, _mm512_permutexvar_epi32, (__m512i at, __m512i a), I32(a, I32(at, i) & 15))
BY_LANE(__m512i, I16, _mm512_permutexvar_epi16, (__m512i at, __m512i a), I16(a, I16(at, i) & 31))
BY_LANE(__m512, I32, _mm512_permutexvar_ps, (__m512i at, __m512 a), I32(a, I32(at, i) & 15))
BY_LANE(__m512, I32, _mm512_mask_blend_ps, (__mmask16 k, __m512 a, __m512 b), IS_ON_ ? I32(b, i) : I32(a, i))
BY_LANE(__m512i, I32, _mm512_mask_blend_epi32, (__mmask16 k, __m512i a, __m512i b), IS_ON_ ? I32(b, i) : I32(a, i))

// Conversions.
#define WITHIN_(x, low, high) ((x) < (low) ? (low) : (x) > (high) ? (high) : (x))
BY_HALF(__m512i, __m256i, _mm512_cvtps_epi32, (__m512 a), _mm256_cvtps_epi32(PS(a)))
BY_HALF(__m512i, __m256i, _mm512_cvttps_epi32, (__m512 a), _mm256_cvttps_epi32(PS(a)))
BY_HALF(__m512, __m256, _mm512_cvtepi32_ps, (__m512i a), _mm256_cvtepi32_ps(SI(a)))
BY_HALF(__m512, __m256, _mm512_cvtph_ps, (__m256i a), _mm256_cvtph_ps(LANE_(__m128i, a, i)))
BY_HALF(__m256i, __m128i, _mm512_cvtps_ph, (__m512 a, int rounding), rounding & 3 ? (__builtin_trap(), (__m128i){0}) : _mm256_cvtps_ph(PS(a), 0))
#define PD(v) LANE_(__m256d, v, i)
#define ROUNDED_(v, how) ((how) == 0 ? _mm256_round_ps(v, 0) : (how) == 1 ? _mm256_floor_ps(v) : (how) == 2 ? _mm256_ceil_ps(v) : _mm256_round_ps(v, 3))
BY_HALF(__m512, __m256, _mm512_roundscale_ps, (__m512 a, int how), ROUNDED_(PS(a), how & 3))
BY_HALF(__m512d, __m256d, _mm512_fmadd_pd, (__m512d a, __m512d b, __m512d c), _mm256_fmadd_pd(PD(a), PD(b), PD(c)))
BY_HALF(__m512d, __m256d, _mm512_cvtps_pd, (__m256 a), _mm256_cvtps_pd(LANE_(__m128, a, i)))
BY_HALF(__m256, __m128, _mm512_cvtpd_ps, (__m512d a), _mm256_cvtpd_ps(PD(a)))
BY_LANE(__m256, F32, _mm512_castps512_ps256, (__m512 a), F32(a, i))
BY_LANE(__m512, F32, _mm512_castps256_ps512, (__m256 a), i < 8 ? F32(a, i) : __builtin_nanf(""))
BY_LANE(__m512i, I32, _mm512_cvtepu8_epi32, (__m128i a), U8(a, i))
BY_LANE(__m512i, I32, _mm512_cvtepi8_epi32, (__m128i a), I8(a, i))
BY_LANE(__m512i, I32, _mm512_cvtepu16_epi32, (__m256i a), U16(a, i))
BY_LANE(__m512i, I32, _mm512_cvtepi16_epi32, (__m256i a), I16(a, i))
BY_LANE(__m512i, I16, _mm512_cvtepu8_epi16, (__m256i a), U8(a, i))
BY_LANE(__m512i, I16, _mm512_cvtepi8_epi16, (__m256i a), I8(a, i))
BY_LANE(__m128i, U8, _mm512_cvtepi32_epi8, (__m512i a), U32(a, i))
BY_LANE(__m256i, U16, _mm512_cvtepi32_epi16, (__m512i a), U32(a, i))
BY_LANE(__m128i, I8, _mm512_cvtsepi32_epi8, (__m512i a), WITHIN_(I32(a, i), -128, 127))
BY_LANE(__m128i, U8, _mm512_cvtusepi32_epi8, (__m512i a), WITHIN_(U32(a, i), 0, 255))
    // clang-format on

    // a * 2^floor(b), rounded once.
    EMULATED float scaled_(float a, float b) {
  if (b != b) return a + b;
  if (__builtin_isinf(b)) return a != a ? (b > 0 ? b : 0) : a * (b > 0 ? b : 0);
  return __builtin_scalbnf(a, (int)WITHIN_(__builtin_floorf(b), -999, 999));
}
BY_LANE(__m512, F32, _mm512_scalef_ps, (__m512 a, __m512 b), scaled_(F32(a, i), F32(b, i)))

// Comparisons.
EMULATED __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  // For each predicate, whether it holds if a < b, a == b, a > b, or they have no order.
  static const char holds[16] = {2, 1, 3, 8, 13, 14, 12, 7, 10, 9, 11, 0, 5, 6, 4, 15};
  __mmask16 k = 0;
  EACH_(16) {
    const int order = a[i] < b[i] ? 0 : a[i] == b[i] ? 1 : a[i] > b[i] ? 2 : 3;
    k |= (holds[predicate & 15] >> order & 1) << i;
  }
  return k;
}
EMULATED __mmask16 _mm512_cmp_epi32_mask(__m512i a, __m512i b, int predicate) {
  __mmask16 k = 0;
  EACH_(16) {
    const int holds[4] = {I32(a, i) == I32(b, i), I32(a, i) < I32(b, i), I32(a, i) <= I32(b, i)};
    k |= (holds[predicate & 3] ^ predicate >> 2) << i;
  }
  return k;
}

// Memory. A lane that the mask leaves out is not touched, and the sanitizers see those that are.
#define MOVES(vector, width, type, mask, size)                                                \
  EMULATED vector width##_mask_loadu_##type(vector r, mask k, const void *from) {             \
    EACH_(sizeof r / size)                                                                    \
    if (IS_ON_) __builtin_memcpy((char *)&r + i * size, (const char *)from + i * size, size); \
    return r;                                                                                 \
  }                                                                                           \
  EMULATED vector width##_maskz_loadu_##type(mask k, const void *from) {                      \
    return width##_mask_loadu_##type((vector){0}, k, from);                                   \
  }                                                                                           \
  EMULATED void width##_mask_storeu_##type(void *to, mask k, vector a) {                      \
    EACH_(sizeof a / size)                                                                    \
    if (IS_ON_) __builtin_memcpy((char *)to + i * size, (const char *)&a + i * size, size);   \
  }
MOVES(__m512, _mm512, ps, __mmask16, 4)
MOVES(__m512i, _mm512, epi32, __mmask16, 4)
MOVES(__m512i, _mm512, epi16, __mmask32, 2)
MOVES(__m512i, _mm512, epi8, __mmask64, 1)
MOVES(__m256i, _mm256, epi16, __mmask16, 2)
MOVES(__m256i, _mm256, epi8, __mmask32, 1)
MOVES(__m128i, _mm, epi8, __mmask16, 1)
#define _mm512_loadu_ps(from) _mm512_maskz_loadu_ps(0xffff, from)
#define _mm512_loadu_si512(from) _mm512_maskz_loadu_epi32(0xffff, from)
#define _mm512_storeu_ps(to, a) _mm512_mask_storeu_ps(to, 0xffff, a)
#define _mm512_storeu_si512(to, a) _mm512_mask_storeu_epi32(to, 0xffff, a)
#define _mm512_mask_cvtepi32_storeu_epi8(to, k, a) \
  _mm_mask_storeu_epi8(to, k, _mm512_cvtepi32_epi8(a))
#define _mm512_mask_cvtepi32_storeu_epi16(to, k, a) \
  _mm256_mask_storeu_epi16(to, k, _mm512_cvtepi32_epi16(a))
#define __builtin_ia32_loaddquqi512_mask(from, r, k) \
  ((__v64qi)_mm512_mask_loadu_epi8((__m512i)(r), k, from))

// bf16. Both instructions take a subnormal number for 0, and the product never gives one.
static inline float flushed_(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
static inline float widened_(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  return flushed_(F32(bits, 0));
}
static inline uint16_t narrowed_(float x) {
  const float kept = flushed_(x);
  const uint32_t bits = U32(kept, 0);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline float with_product_(float sum, uint16_t a, uint16_t b) {
  return flushed_(__builtin_fmaf(widened_(a), widened_(b), flushed_(sum)));
}
// clang-format off
BY_LANE(__m256bh, U16, _mm512_cvtneps_pbh, (__m512 a), narrowed_(a[i]))
BY_LANE(__m512bh, U16, _mm512_cvtne2ps_pbh, (__m512 a, __m512 b), narrowed_(i < 16 ? b[i] : a[i - 16]))
BY_LANE(__m512, F32, _mm512_dpbf16_ps, (__m512 sum, __m512bh a, __m512bh b),
        with_product_(with_product_(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]))

// VNNI. The sums wrap.
#define BYTES_(j) U8(a, 4 * i + j) * I8(b, 4 * i + j)
#define WORDS_(j) (uint32_t)(I16(a, 2 * i + j) * I16(b, 2 * i + j))
#define DOTS(vector, bytes, words) \
  BY_LANE(vector, U32, bytes, (vector sum, vector a, vector b), U32(sum, i) + BYTES_(0) + BYTES_(1) + BYTES_(2) + BYTES_(3)) \
  BY_LANE(vector, U32, words, (vector sum, vector a, vector b), U32(sum, i) + WORDS_(0) + WORDS_(1))
DOTS(__m512i, _mm512_dpbusd_epi32, _mm512_dpwssd_epi32)
DOTS(__m256i, _mm256_dpbusd_avx_epi32, _mm256_dpwssd_avx_epi32)
// clang-format on

// The instructions that vec.h's ACCUMULATE would write as assembly.
#if defined(__AVX512F__)
#define DOT_(op, sum, a, b) _mm512_##op##_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#else
#define DOT_(op, sum, a, b) _mm256_##op##_avx_epi32((__m256i)(sum), (__m256i)(a), (__m256i)(b))
#endif
#define emulated_vpdpbusd(sum, a, b) DOT_(dpbusd, sum, a, b)
#define emulated_vpdpwssd(sum, a, b) DOT_(dpwssd, sum, a, b)
#define emulated_vdpbf16ps(sum, a, b) _mm512_dpbf16_ps((__m512)(sum), (__m512bh)(a), (__m512bh)(b))

// These names are the kernels' to use.
#undef F32
#undef I32
#undef U32
#undef I16
#undef U16
#undef I8
#undef U8
#undef PS
#undef SI
#undef SHIFT
#undef MOVES
#undef DOTS
