// The Hadamard transform of a chunk, in the order of acc/ir/mixing.py.
#pragma once

#include "narrow.h"

#define MIXED (4 * CHUNK_LINES)
// Mixed value i is byte i / CHUNK_LINES of word i % CHUNK_LINES. So a slab of this many vectors
// holds one byte of each word, and codes are packed with no shuffle.
#define SLAB (CHUNK_LINES / LANES)

INLINE void mix(vec chunk[4 * SLAB]) {
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    const vec signs = ints_to_floats(1 - 2 * (LANE_NUMBERS >> round & 1));
    UNROLL for (int i = 0; i < 4 * SLAB; i++) {
      chunk[i] = vec_fma(chunk[i], signs, vec_swap(chunk[i], 1 << round));
    }
  }
  UNROLL for (int round = 0; round < __builtin_ctz(4 * SLAB); round++) {
    UNROLL for (int i = 0; i < 4 * SLAB; i++) {
      if (i >> round & 1) continue;
      const vec first = chunk[i], second = chunk[i + (1 << round)];
      chunk[i] = first + second, chunk[i + (1 << round)] = first - second;
    }
  }
}
