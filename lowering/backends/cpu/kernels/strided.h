// Vectors whose lanes are not next to each other in memory.
#pragma once

#include "storage.h"

#define ITEM(lane) items[lane]

INLINE vec vec_of_items(const float *items) { return (vec){EACH_LANE(ITEM)}; }
INLINE vec_int vec_int_of_items(const int32_t *items) { return (vec_int){EACH_LANE(ITEM)}; }
INLINE vec_mask vec_mask_of_items(const int32_t *items) {
  return ints_ne(vec_int_of_items(items), (vec_int){0});
}
INLINE vec_long vec_long_of_items(const int64_t *items) {
  vec_long v = {0};
  UNROLL for (int lane = 0; lane < LANES / 2; lane++) {
    v.low[lane] = items[lane], v.high[lane] = items[LANES / 2 + lane];
  }
  return v;
}

// The `vector` whose first `count` lanes the statements give, each by setting `items[lane]`. A
// whole one is put together in registers, since a load would wait for so many stores.
#define FROM_LANES(vector, item, count, ...)                               \
  ({                                                                       \
    vector whole;                                                          \
    if (__builtin_expect(count >= LANES, 1)) {                             \
      item items[LANES];                                                   \
      UNROLL for (int lane = 0; lane < LANES; lane++){__VA_ARGS__} whole = \
          vector##_of_items(items);                                        \
    } else {                                                               \
      item items[LANES] = {0};                                             \
      for (int lane = 0; lane < count; lane++) {                           \
        __VA_ARGS__                                                        \
      }                                                                    \
      whole = vector##_of_items(items);                                    \
    }                                                                      \
    whole;                                                                 \
  })

#define BACKWARDS(lane) (LANES - 1 - lane)
#define EVERY_OTHER(lane) (2 * lane + lane / (LANES / 2))

// from[0], from[step] and so on, for a step of -1, 1 or 2. Nothing past the last is read.
INLINE vec vec_load_every(const float *from, const int step) {
  if (step == 1) return vec_load(from);
  if (step == 2) return SHUFFLE(vec_load(from), vec_load(from + LANES - 1), EVERY_OTHER);
  const vec v = vec_load(from - (LANES - 1));
  return SHUFFLE(v, v, BACKWARDS);
}

#define TILE_HEIGHT 32
#define TILE_WIDTH 64

// tile[row][column] = from[column * stride + row], for items of that many bytes. The tile's rows
// are TILE_WIDTH items apart. It has at most TILE_HEIGHT of them.
void acc_turn_tile(void *tile, const void *from, int64_t stride, int64_t rows, int64_t columns,
                   int bytes);
