// Transposing a tile, so that a loop reads and writes whole cache lines on both sides.
#include "strided.h"

INLINE vec load(const char *from, int64_t count, const int bytes) {
  if (bytes == 1) return (vec)from_packed8(packed8_load(from, count));
  if (bytes == 2) return (vec)from_packed16(packed16_load(from, count));
  return (vec)ints_load((const int32_t *)from, count);
}

INLINE void store(char *to, vec v, const int bytes) {
  if (bytes == 1) return low_bytes_store(to, (vec_int)v, LANES);
  if (bytes == 2) return packed16_store(to, to_packed16((vec_int)v), LANES);
  memcpy(to, &v, sizeof v);
}

// Past the last column, that one is read again.
INLINE void turn_square(char *to, const char *from, int64_t stride, int64_t rows, int64_t columns,
                        const int bytes) {
  vec square[LANES];
  UNROLL for (int i = 0; i < LANES; i++) {
    square[i] = load(from + (i < columns ? i : columns - 1) * stride * bytes, rows, bytes);
  }
  vec_transpose(square);
  UNROLL for (int i = 0; i < LANES; i++) store(to + i * TILE_WIDTH * bytes, square[i], bytes);
}

INLINE void turn(char *tile, const char *from, int64_t stride, int64_t rows, int64_t columns,
                 const int bytes) {
  for (int64_t column = 0; column < columns; column += LANES) {
    for (int64_t row = 0; row < rows; row += LANES) {
      char *to = tile + (row * TILE_WIDTH + column) * bytes;
      const char *corner = from + (column * stride + row) * bytes;
      if (row + LANES <= rows && column + LANES <= columns) {
        turn_square(to, corner, stride, LANES, LANES, bytes);
      } else {
        turn_square(to, corner, stride, rows - row, columns - column, bytes);
      }
    }
  }
}

void acc_turn_tile(void *tile, const void *from, int64_t stride, int64_t rows, int64_t columns,
                   int bytes) {
  if (bytes == 1) return turn(tile, from, stride, rows, columns, 1);
  if (bytes == 2) return turn(tile, from, stride, rows, columns, 2);
  if (bytes == 4) return turn(tile, from, stride, rows, columns, 4);
  for (int64_t column = 0; column < columns; column++) {
    for (int64_t row = 0; row < rows; row++) {
      ((int64_t *)tile)[row * TILE_WIDTH + column] = ((const int64_t *)from)[column * stride + row];
    }
  }
}
