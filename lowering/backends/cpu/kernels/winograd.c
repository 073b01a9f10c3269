// Winograd's F(m x m, 3 x 3) convolution, for m = 2 or 4: Y = A' [(G g G') . (B' d B)] A.
//
// The image is cut into tiles of m x m outputs, each computed from (m + 2)^2 inputs. After the
// input transform, each of those (m + 2)^2 points is one matrix product over the channels, with a
// row for each tile. That takes 2.25 or 4 times fewer multiplications than direct convolution.
//
// With many tiles, each thread takes blocks of them through all three stages. With few, the team
// transforms them together and then splits the panels, so that the weights are read only once.
#include "gemm.h"

#define MAX_SIDE 6
#ifndef MAX_BLOCK_TILES
#define MAX_BLOCK_TILES 66
#endif
#ifndef SMALL_BLOCK_TILES
#define SMALL_BLOCK_TILES 18
#endif
#ifndef CACHED_WEIGHT_BYTES
#define CACHED_WEIGHT_BYTES (640 * 1024)
#endif

typedef struct {
  const acc_window *shape;
  int m;
  int64_t across, down, tiles, panels;
  int shared;                  // the team works on one block together
  int64_t block;               // the most tiles in a block
  int64_t in_plane, out_plane; // floats from one point's matrix to the next
} plan;

static plan plan_for(const acc_window *s, int m, int threads) {
  plan p = {.shape = s, .m = m, .panels = acc_ceildiv(s->out_channels, PANEL)};
  p.across = acc_ceildiv(s->x.out_size, m);
  p.down = acc_ceildiv(s->y.out_size, m);
  p.tiles = s->batch * p.across * p.down;
  const int64_t weight_bytes = (m + 2) * (m + 2) * s->channels * p.panels * PANEL * sizeof(float);
  const int64_t most = weight_bytes <= CACHED_WEIGHT_BYTES ? SMALL_BLOCK_TILES : MAX_BLOCK_TILES;
  p.shared = p.tiles <= most && p.panels >= threads;
  p.block = acc_min(most, p.tiles);
  // The extra line keeps the points of one tile out of each other's cache sets.
  p.in_plane = acc_aligned(p.block * s->channels) + 16;
  p.out_plane = acc_aligned(p.block * PANEL) + 16;
  return p;
}

static int64_t floats_per_thread(const plan *p) {
  return (p->m + 2) * (p->m + 2) * (p->in_plane + p->out_plane);
}

int64_t acc_winograd_scratch(const acc_window *shape, int m, int threads) {
  const plan p = plan_for(shape, m, threads);
  return threads * floats_per_thread(&p);
}

// out = B' d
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

// out = A' d
INLINE void collect(const int m, const vec *d, vec *out) {
  const vec sum_near = d[1] + d[2], gap_near = d[1] - d[2];
  if (m == 2) {
    out[0] = d[0] + sum_near;
    out[1] = gap_near + d[3];
    return;
  }
  const vec sum_far = d[3] + d[4], gap_far = d[3] - d[4];
  out[0] = d[0] + sum_near + sum_far;
  out[1] = gap_near + 2.0f * gap_far;
  out[2] = sum_near + 4.0f * sum_far;
  out[3] = gap_near + 8.0f * gap_far + d[5];
}

typedef struct {
  int64_t image, y, x;  // of the tile's first output
} corner;

static corner corner_of(const plan *p, int64_t tile) {
  const int64_t row = tile / p->across;
  return (corner){row / p->down, row % p->down * p->m, tile % p->across * p->m};
}

INLINE void transform_input(const plan *p, const int m, int64_t tile, const float *input, float *to) {
  const acc_window *s = p->shape;
  const corner at = corner_of(p, tile);
  const int64_t top = at.y - s->y.padding, left = at.x - s->x.padding;
  const int64_t channels = s->channels, line = s->x.size * channels, plane = p->in_plane;
  const int64_t first = (at.image * s->y.size + top) * line + left * channels;
  unsigned rows_inside = 0, columns_inside = 0;
  for (int i = 0; i < m + 2; i++) {
    rows_inside |= (unsigned)(top + i >= 0 && top + i < s->y.size) << i;
    columns_inside |= (unsigned)(left + i >= 0 && left + i < s->x.size) << i;
  }
  for (int64_t c = 0; c < channels; c += LANES) {
    vec half[MAX_SIDE][MAX_SIDE], d[MAX_SIDE], out[MAX_SIDE];
    UNROLL for (int i = 0; i < m + 2; i++) {
      const unsigned inside = rows_inside >> i & 1 ? columns_inside : 0;
      UNROLL for (int j = 0; j < m + 2; j++) {
        d[j] = inside >> j & 1 ? vec_load(input + (first + i * line + j * channels + c)) : (vec){0};
      }
      spread(m, d, out);
      UNROLL for (int j = 0; j < m + 2; j++) half[j][i] = out[j];
    }
    UNROLL for (int j = 0; j < m + 2; j++) {
      spread(m, half[j], out);
      UNROLL for (int i = 0; i < m + 2; i++) vec_store(to + (i * (m + 2) + j) * plane + c, out[i]);
    }
  }
}

INLINE void transform_output(const plan *p, const int m, int64_t tile, int64_t panel,
                             const float *from, const acc_epilogue *epilogue, float *output) {
  const acc_window *s = p->shape;
  const corner at = corner_of(p, tile);
  const int64_t channels = s->out_channels, line = s->x.out_size * channels, plane = p->out_plane;
  const int64_t first = (at.image * s->y.out_size + at.y) * line + at.x * channels + panel * PANEL;
  const int64_t rows = s->y.out_size - at.y, columns = s->x.out_size - at.x;
  const float *residual = epilogue->residual, *biases = epilogue->bias + panel * PANEL;
  const vec low = vec_splat(epilogue->low), high = vec_splat(epilogue->high);
  for (int64_t c = 0; c < acc_min(PANEL, channels - panel * PANEL); c += LANES) {
    vec half[MAX_SIDE][MAX_SIDE], d[MAX_SIDE], out[MAX_SIDE];
    UNROLL for (int j = 0; j < m + 2; j++) {
      UNROLL for (int i = 0; i < m + 2; i++) d[i] = vec_load(from + (i * (m + 2) + j) * plane + c);
      collect(m, d, out);
      UNROLL for (int i = 0; i < m; i++) half[i][j] = out[i];
    }
    const vec bias = vec_load(biases + c);
    UNROLL for (int i = 0; i < m; i++) {
      collect(m, half[i], out);
      UNROLL for (int j = 0; j < m; j++) {
        if (i >= rows || j >= columns) continue;
        const int64_t to = first + i * line + j * channels + c;
        const vec sum = residual ? out[j] + bias + vec_load(residual + to) : out[j] + bias;
        vec_store(output + to, vec_clamp(sum, low, high));
      }
    }
  }
}

// `points` is where the block that starts at tile `first` goes.
static void transform_inputs(const plan *p, acc_range tiles, int64_t first, const float *input,
                             float *points) {
  for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
    float *to = points + (tile - first) * p->shape->channels;
    p->m == 2 ? transform_input(p, 2, tile, input, to) : transform_input(p, 4, tile, input, to);
  }
}

static void finish_block(const plan *p, acc_range tiles, acc_range panels, const float *points,
                         const float *weights, const acc_epilogue *epilogue, float *products,
                         float *output) {
  const int64_t count = (p->m + 2) * (p->m + 2), channels = p->shape->channels;
  const float *rows[MAX_BLOCK_TILES];
  for (int64_t row = 0; row < tiles.end - tiles.begin; row++) rows[row] = points + row * channels;
  for (int64_t panel = panels.begin; panel < panels.end; panel++) {
    for (int64_t point = 0; point < count; point++) {
      acc_multiply(&(acc_product){
          .a = rows,
          .a_offset = point * p->in_plane,
          .rows = tiles.end - tiles.begin,
          .taps = 1,
          .depth = channels,
          .b = weights + (panel * count + point) * channels * PANEL,
          .c = products + point * p->out_plane,
          .c_stride = PANEL,
          .columns = acc_min(PANEL, p->shape->out_channels - panel * PANEL),
      });
    }
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      const float *from = products + (tile - tiles.begin) * PANEL;
      p->m == 2 ? transform_output(p, 2, tile, panel, from, epilogue, output)
                : transform_output(p, 4, tile, panel, from, epilogue, output);
    }
  }
}

void acc_winograd(const acc_team *team, const acc_window *shape, int m, const float *input,
                  const float *weights, const acc_epilogue *epilogue, float *output,
                  float *scratch) {
  const plan p = plan_for(shape, m, team->count);
  float *points = scratch + team->index * floats_per_thread(&p);
  float *products = points + (m + 2) * (m + 2) * p.in_plane;
  const acc_range mine = acc_share(team, p.tiles);
  if (p.shared) {
    transform_inputs(&p, mine, 0, input, scratch);
    acc_wait(team);
    const acc_range all = {0, p.tiles};
    finish_block(&p, all, acc_share(team, p.panels), scratch, weights, epilogue, products, output);
    return;
  }
  const int64_t blocks = acc_ceildiv(mine.end - mine.begin, p.block);
  for (int64_t index = 0; index < blocks; index++) {
    acc_range block = acc_part(mine.end - mine.begin, blocks, index);
    block.begin += mine.begin, block.end += mine.begin;
    transform_inputs(&p, block, block.begin, input, points);
    finish_block(&p, block, (acc_range){0, p.panels}, points, weights, epilogue, products, output);
  }
}
