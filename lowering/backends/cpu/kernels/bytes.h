// Vectors of bytes, for loops that have no wider value. A bool is 0 or 1.
#pragma once

#include "storage.h"

#define BYTE_LANES (4 * LANES)

typedef uint8_t vec_packed __attribute__((vector_size(BYTE_LANES)));

INLINE vec_packed packed_splat(uint8_t x) { return x + (vec_packed){0}; }

INLINE vec_packed vec_load_packed_some(const void *from, int64_t count) {
  vec_packed v = {0};
  if (__builtin_expect(count >= BYTE_LANES, 1)) {
    memcpy(&v, from, sizeof v);
    return v;
  }
  uint8_t some[BYTE_LANES] = {0};
  copy_short(some, from, count, BYTE_LANES);
  memcpy(&v, some, sizeof v);
  return v;
}

INLINE void vec_store_packed_some(void *to, vec_packed v, int64_t count) {
  STORE_FIRST(to, v, count, BYTE_LANES);
}

INLINE vec_packed vec_load_packed(const void *from) {
  return vec_load_packed_some(from, BYTE_LANES);
}
INLINE void vec_store_packed(void *to, vec_packed v) { vec_store_packed_some(to, v, BYTE_LANES); }

INLINE vec_packed packed_eq(vec_packed a, vec_packed b) { return (vec_packed)(a == b) & 1; }
INLINE vec_packed packed_ne(vec_packed a, vec_packed b) { return (vec_packed)(a != b) & 1; }
INLINE vec_packed packed_lt(vec_packed a, vec_packed b) { return (vec_packed)(a < b) & 1; }
INLINE vec_packed packed_le(vec_packed a, vec_packed b) { return (vec_packed)(a <= b) & 1; }

INLINE vec_packed packed_where(vec_packed is_yes, vec_packed yes, vec_packed no) {
  return no ^ ((yes ^ no) & -is_yes);
}
INLINE vec_packed packed_maximum(vec_packed a, vec_packed b) {
  return a ^ ((a ^ b) & (vec_packed)(a <= b));
}
INLINE vec_packed packed_minimum(vec_packed a, vec_packed b) {
  return a ^ b ^ packed_maximum(a, b);
}

// 1 in the first `count` lanes.
INLINE vec_packed packed_first(int64_t count) {
  const vec_packed numbers = (vec_packed)(LANE_NUMBERS * 0x04040404 + 0x03020100);
  return packed_lt(numbers, packed_splat(count < BYTE_LANES ? count : BYTE_LANES));
}
