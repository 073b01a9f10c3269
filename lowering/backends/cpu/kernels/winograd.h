// Winograd's F(m x m, 3 x 3) convolution, for m = 2 or 4: Y = A' [(G g G') . (B' d B)] A.
//
// The image is cut into tiles of m x m outputs, each computed from (m + 2)^2 inputs. After the
// input transform, each of those (m + 2)^2 points is one matrix product over the channels, with a
// row for each tile. That takes 2.25 or 4 times fewer multiplications than direct convolution.
// One driver serves each arithmetic in which those products are done.
#pragma once

#include "gemm.h"

#define MAX_SIDE 6
#define MAX_POINTS (MAX_SIDE * MAX_SIDE)
#define SCALES 48  // of a tile: one for each point, in whole lines

typedef struct winograd winograd;

// The transformed inputs of some tiles.
typedef struct {
  char *points;   // [point][tile][channel]
  float *scales;  // [tile][SCALES], if they are codes
} transformed;

// One point of a block of tiles, times one panel.
typedef struct {
  const void *const *rows;  // at the first point
  const float *scales;
  int64_t count, point, columns;
  const char *weights;
  float *products;  // [tile][column of the panel]
} point_product;

typedef struct {
  int64_t bytes;  // of an input, and of a weight
  int is_scaled;  // the weights start with a factor for each channel, and each panel with scales
  // `spare` has room for one tile's points as floats, if they are scaled.
  void (*prepare)(const winograd *p, int64_t tile, transformed to, float *spare);
  void (*multiply)(const winograd *p, const point_product *product);
} arithmetic;

struct winograd {
  const acc_layer_job *job;
  const arithmetic *in;
  int m;
  int64_t points, across, down, tiles, panels;
  int64_t point_bytes;  // of one panel's weights
  int is_cached;        // the weights stay in a core's cache
  // What a thread takes on alone: blocks of tiles, panels of a block, or points of a panel.
  enum { BY_BLOCKS, BY_PANELS, BY_POINTS } split;
  int64_t blocks, block;        // their number, and the most tiles in one
  int64_t in_plane, out_plane;  // from one point's matrix to the next, in bytes and in floats
};

void acc_run_winograd(const arithmetic *in, const acc_team *team, const acc_layer_job *job,
                      float *scratch);
int64_t acc_winograd_scratch(const arithmetic *in, const acc_layer_job *job, int threads);

// The extra line keeps the points of one tile out of each other's cache sets.
static inline int64_t spare_plane(const acc_layer_job *job) {
  return acc_round_up(job->channels, LINE) | LINE;
}

// out = B' d. acc/ir/winograd.py adds in the same order.
INLINE void spread(const int m, const vec *d, vec *out) {
  if (m == 2) {
    out[0] = d[0] - d[2];
    out[1] = d[1] + d[2];
    out[2] = d[2] - d[1];
    out[3] = d[3] - d[1];
    return;
  }
  const vec even_near = d[4] - 4.0f * d[2], odd_near = d[3] - 4.0f * d[1];
  const vec even_far = d[4] - d[2], odd_far = d[3] - d[1];
  out[0] = 4.0f * (d[0] - d[2]) + even_far;
  out[1] = even_near + odd_near;
  out[2] = even_near - odd_near;
  out[3] = even_far + 2.0f * odd_far;
  out[4] = even_far - 2.0f * odd_far;
  out[5] = (d[5] - d[3]) - 4.0f * odd_far;
}

typedef struct {
  int64_t image, y, x;  // of the tile's first output
} corner;

static inline corner corner_of(const winograd *p, int64_t tile) {
  const int64_t row = tile / p->across;
  return (corner){row / p->down, row % p->down * p->m, tile % p->across * p->m};
}

// The points are `plane` floats apart. `factors` may be null.
INLINE void transform_input(const winograd *p, const int m, int64_t tile, const float *factors,
                            float *to, int64_t plane) {
  const acc_layer_job *s = p->job;
  const corner at = corner_of(p, tile);
  const int64_t top = at.y - s->y.padding, left = at.x - s->x.padding;
  const int64_t line = s->input.strides[2], step = s->input.strides[3];
  const float *image = acc_row(&s->input, at.image);
  const int64_t first = top * line + left * step, channels = s->channels;
  unsigned rows_inside = 0, columns_inside = 0;
  for (int i = 0; i < m + 2; i++) {
    rows_inside |= (unsigned)(top + i >= 0 && top + i < s->y.size) << i;
    columns_inside |= (unsigned)(left + i >= 0 && left + i < s->x.size) << i;
  }
  for (int64_t c = 0; c < channels; c += LANES) {
    if (c % LINE == 0) {  // the pixels that the next tile adds
      UNROLL for (int j = m + 2; j < 2 * m + 2; j++)
          prefetch_tile(image + (first + j * step + c), 0, line, m + 2, 1);
    }
    vec half[MAX_SIDE][MAX_SIDE], d[MAX_SIDE], out[MAX_SIDE];
    UNROLL for (int i = 0; i < m + 2; i++) {
      const unsigned inside = rows_inside >> i & 1 ? columns_inside : 0;
      UNROLL for (int j = 0; j < m + 2; j++) {
        d[j] = inside >> j & 1 ? vec_load(image + (first + i * line + j * step + c)) : (vec){0};
      }
      spread(m, d, out);
      UNROLL for (int j = 0; j < m + 2; j++) half[j][i] = out[j];
    }
    const vec factor = factors ? vec_load(factors + c) : vec_splat(1);
    UNROLL for (int j = 0; j < m + 2; j++) {
      spread(m, half[j], out);
      UNROLL for (int i = 0; i < m + 2; i++) {
        vec_store(to + (i * (m + 2) + j) * plane + c, out[i] * factor);
      }
    }
  }
}
