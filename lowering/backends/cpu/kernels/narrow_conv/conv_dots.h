// Adding to each lane the products of a word of inputs and a word of weights. Integer sums are
// exact, and so alike in every form.
#pragma once

#include "narrow_conv.h"

INLINE vec_bits dot_bf16(vec_bits sum, vec_bits x, vec_bits w) {
#if defined(ACC_BF16)
  ACCUMULATE(vdpbf16ps, sum, x, w);
  return sum;
#else
  const vec high = vec_fma((vec)(x & 0xffff0000), (vec)(w & 0xffff0000), (vec)sum);
  return (vec_bits)vec_fma((vec)(x << 16), (vec)(w << 16), high);
#endif
}

// The `bits` of each lane from bit `first` up, with their sign.
INLINE vec_bits signed_field(vec_bits v, int first, int bits) {
  return (vec_bits)((vec_int)(v << (32 - first - bits)) >> (32 - bits));
}

INLINE vec_bits dot_int16(vec_bits sum, vec_bits x, vec_bits w) {
#if defined(ACC_VNNI)
  ACCUMULATE(vpdpwssd, sum, x, w);
#elif defined(X86) && !defined(ACC_EMULATED)  // gcc 12 would reorder plain additions, and spill
  __asm__ volatile("vpaddd %1, %0, %0"
                   : "+v"(sum)
                   : "v"(X86(madd_epi16)((integers)x, (integers)w)));
#else
  for (int at = 0; at < 32; at += 16) sum += signed_field(x, at, 16) * signed_field(w, at, 16);
#endif
  return sum;
}

// x86 without VNNI takes two words at once, and adds four products in 16 bits. That is three
// multiplications where others take four. acc/ir/filters.py scales the weights so that it fits.
#if defined(X86) && !defined(ACC_VNNI)
#define INT8_WORDS 2
INLINE vec_bits dot_int8(vec_bits sum, const vec_bits *x, const vec_bits *w) {
  const integers quads = X86(add_epi16)(X86(maddubs_epi16)((integers)x[0], (integers)w[0]),
                                        X86(maddubs_epi16)((integers)x[1], (integers)w[1]));
  sum += (vec_bits)X86(madd_epi16)(quads, X86(set1_epi16)(1));
  KEEP_IN_A_REGISTER(sum);
  return sum;
}
#else
#define INT8_WORDS 1
INLINE vec_bits dot_int8(vec_bits sum, const vec_bits *x, const vec_bits *w) {
#if defined(ACC_VNNI)
  ACCUMULATE(vpdpbusd, sum, *x, *w);
#elif LOWEST_CODE
  sum = (vec_bits)vdotq_s32((int32x4_t)sum, (int8x16_t)*x, (int8x16_t)*w);
#else
  for (int at = 0; at < 32; at += 8) sum += (*x >> at & 0xff) * signed_field(*w, at, 8);
#endif
  return sum;
}
#endif
