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
// Blocks are small while the weights stay in cache. On Zen 5, halving either is within 5%.
#define MAX_BLOCK_TILES 66
#define SMALL_BLOCK_TILES 18
#define CACHED_WEIGHT_BYTES (640 * 1024)

typedef struct {
  const acc_layer_job *shape;
  int m;
  int64_t across, down, tiles, panels;
  int shared;                   // the team works on one block together
  int64_t block;                // the most tiles in a block
  int64_t in_plane, out_plane;  // floats from one point's matrix to the next
} plan;

static plan plan_for(const acc_layer_job *s, int threads) {
  const int m = s->tile;
  plan p = {.shape = s, .m = m, .panels = acc_ceildiv(s->out_channels, s->panel)};
  p.across = acc_ceildiv(s->x.out_size, m);
  p.down = acc_ceildiv(s->y.out_size, m);
  p.tiles = s->batch * p.across * p.down;
  const int64_t weight_bytes =
      (m + 2) * (m + 2) * s->channels * p.panels * s->panel * sizeof(float);
  const int64_t most = weight_bytes <= CACHED_WEIGHT_BYTES ? SMALL_BLOCK_TILES : MAX_BLOCK_TILES;
  p.shared = p.tiles <= most && p.panels >= threads;
  p.block = acc_min(most, p.tiles);
  // The extra line keeps the points of one tile out of each other's cache sets.
  p.in_plane = acc_round_up(p.block * s->channels, LINE) + LINE;
  p.out_plane = acc_round_up(p.block * s->panel, LINE) + LINE;
  return p;
}

static int64_t floats_per_thread(const plan *p) {
  return (p->m + 2) * (p->m + 2) * (p->in_plane + p->out_plane);
}

static int64_t scratch_for(const void *job, int threads) {
  const plan p = plan_for(job, threads);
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

INLINE void transform_input(const plan *p, const int m, int64_t tile, float *to) {
  const acc_layer_job *s = p->shape;
  const corner at = corner_of(p, tile);
  const int64_t top = at.y - s->y.padding, left = at.x - s->x.padding;
  const int64_t line = s->input.strides[2], step = s->input.strides[3], plane = p->in_plane;
  const float *image = acc_row(&s->input, at.image);
  const int64_t first = top * line + left * step, channels = s->channels;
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
        d[j] = inside >> j & 1 ? vec_load(image + (first + i * line + j * step + c)) : (vec){0};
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

INLINE void transform_output(const plan *p, const int m, int64_t tile, acc_range channels,
                             const float *from) {
  const acc_layer_job *s = p->shape;
  const corner at = corner_of(p, tile);
  const int64_t width = s->x.out_size, plane = p->out_plane;
  const int64_t first = (at.image * s->y.out_size + at.y) * width + at.x;
  const int64_t rows = acc_min(m, s->y.out_size - at.y), columns = acc_min(m, width - at.x);
  const acc_view output = s->output, residual = s->residual;
  const float *biases = s->bias.data;
  const vec low = vec_splat(s->low), high = vec_splat(s->high);
  for (int64_t c = channels.begin; c < channels.end; c += LANES, from += LANES) {
    vec half[MAX_SIDE][MAX_SIDE], d[MAX_SIDE], out[MAX_SIDE];
    UNROLL for (int j = 0; j < m + 2; j++) {
      UNROLL for (int i = 0; i < m + 2; i++) d[i] = vec_load(from + (i * (m + 2) + j) * plane);
      collect(m, d, out);
      UNROLL for (int i = 0; i < m; i++) half[i][j] = out[i];
    }
    const vec bias = biases ? vec_load(biases + c) : (vec){0};
    UNROLL for (int i = 0; i < m; i++) {
      collect(m, half[i], out);
      UNROLL for (int j = 0; j < m; j++) {
        if (i >= rows || j >= columns) continue;
        const int64_t pixel = first + i * width + j;
        vec sum = out[j] + bias;
        if (residual.data) sum += vec_load(acc_row(&residual, pixel) + c);
        vec_store(acc_row(&output, pixel) + c, vec_clamp(sum, low, high));
      }
    }
  }
  for (int64_t pixel = first; pixel < first + rows * width; pixel += width) {
    acc_finish(&s->epilogue, (acc_range){pixel, pixel + columns}, channels);
  }
}

// `points` is where the block that starts at tile `first` goes.
static void transform_inputs(const plan *p, acc_range tiles, int64_t first, float *points) {
  for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
    float *to = points + (tile - first) * p->shape->channels;
    p->m == 2 ? transform_input(p, 2, tile, to) : transform_input(p, 4, tile, to);
  }
}

static void finish_block(const plan *p, acc_range tiles, acc_range channels, const float *points,
                         float *products) {
  const acc_layer_job *s = p->shape;
  const int64_t count = (p->m + 2) * (p->m + 2);
  const float *rows[MAX_BLOCK_TILES];
  acc_point_at_rows(rows, points, s->channels, acc_length(tiles));
  for (int64_t first = channels.begin; first < channels.end; first += s->panel) {
    const acc_range panel = {first, acc_min(first + s->panel, channels.end)};
    for (int64_t point = 0; point < count; point++) {
      acc_multiply(&(acc_product){
          .a = rows,
          .a_offset = point * p->in_plane,
          .a_step = 1,
          .rows = acc_length(tiles),
          .taps = 1,
          .depth = s->channels,
          .b = (const float *)s->weights.data + (first * count + point * s->panel) * s->channels,
          .b_stride = s->panel,
          .c = products + point * p->out_plane,
          .c_stride = s->panel,
          .columns = acc_length(panel),
          .is_cold = 1,
      });
    }
    for (int64_t tile = tiles.begin; tile < tiles.end; tile++) {
      const float *from = products + (tile - tiles.begin) * s->panel;
      p->m == 2 ? transform_output(p, 2, tile, panel, from)
                : transform_output(p, 4, tile, panel, from);
    }
  }
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const plan p = plan_for(job, team->count);
  const int64_t channels = p.shape->out_channels;
  float *points = scratch + team->index * floats_per_thread(&p);
  float *products = points + (p.m + 2) * (p.m + 2) * p.in_plane;
  const acc_range tiles = {0, p.tiles};
  const float work = (float)p.tiles * (p.m + 2) * (p.m + 2) * p.shape->channels * channels;
  if (p.shared) {
    transform_inputs(&p, acc_share(team, p.tiles), 0, scratch);
    acc_wait(team);
    acc_queue queue = acc_queue_of(team, p.panels, work);
    for (int64_t panel; (panel = acc_take(&queue)) >= 0;) {
      const int64_t first = panel * p.shape->panel;
      finish_block(&p, tiles, (acc_range){first, acc_min(first + p.shape->panel, channels)},
                   scratch, products);
    }
    return;
  }
  const int64_t blocks = team->count * acc_ceildiv(acc_ceildiv(p.tiles, team->count), p.block ?: 1);
  acc_queue queue = acc_queue_of(team, blocks, work);
  for (int64_t index; (index = acc_take(&queue)) >= 0;) {
    const acc_range block = acc_part(tiles, blocks, index);
    transform_inputs(&p, block, block.begin, points);
    finish_block(&p, block, (acc_range){0, channels}, points, products);
  }
}

const acc_kernel acc_winograd = {run, scratch_for};
