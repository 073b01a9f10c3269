// The driver of Winograd's convolution, and its arithmetic in fp32.
//
// With many tiles, each thread takes blocks of them through all three stages. With few, the team
// transforms them together and then splits the weights, so that each is read only once.
#include "winograd.h"

// Blocks are small while the weights stay in cache. On Zen 5 and Zen 3, halving either costs
// up to 5%.
#define MAX_BLOCK_TILES 66
#define SMALL_BLOCK_TILES 18
#define EVEN_ENOUGH 0.88f  // the share of the team's time that whole panels must fill

static winograd plan_for(const arithmetic *in, const acc_layer_job *s, int threads) {
  const int m = s->tile;
  winograd p = {s, in, m, (m + 2) * (m + 2), .panels = acc_ceildiv(s->out_channels, s->panel)};
  p.across = acc_ceildiv(s->x.out_size, m);
  p.down = acc_ceildiv(s->y.out_size, m);
  p.tiles = s->batch * p.across * p.down;
  p.point_bytes = (s->channels * in->bytes + in->is_scaled * sizeof(float)) * s->panel;
  p.is_cached = acc_stays_in_cache(p.panels * p.points * p.point_bytes);

  p.blocks = acc_ceildiv(p.tiles, p.is_cached ? SMALL_BLOCK_TILES : MAX_BLOCK_TILES);
  if (2 * p.blocks > threads) {
    p.split = BY_BLOCKS, p.blocks = acc_round_up(p.blocks, threads);
  } else {
    const int64_t items = p.blocks * p.panels;
    p.split = items >= EVEN_ENOUGH * acc_round_up(items, threads) ? BY_PANELS : BY_POINTS;
  }
  p.block = acc_ceildiv(p.tiles, p.blocks ?: 1);
  // The extra line keeps the points of one tile out of each other's cache sets.
  p.in_plane = acc_round_up(p.block * s->channels * in->bytes, LINE_BYTES) | LINE_BYTES;
  p.out_plane = acc_round_up(p.block * s->panel, LINE) | LINE;
  return p;
}

// Scratch memory has so many of each of these, in floats.
typedef struct {
  int64_t inputs, products, spare;
} areas;

static areas sizes_of(const winograd *p) {
  const int is_scaled = p->in->is_scaled;
  return (areas){p->points * p->in_plane / sizeof(float) + is_scaled * p->block * SCALES,
                 p->points * p->out_plane, is_scaled * p->points * spare_plane(p->job)};
}

static areas ends_of(const winograd *p, int threads) {
  const areas each = sizes_of(p);
  areas end = {each.inputs * (p->split == BY_BLOCKS ? threads : p->blocks)};
  end.products =
      end.inputs + each.products * (p->split == BY_POINTS ? p->blocks * p->panels : threads);
  end.spare = end.products + each.spare * threads;
  return end;
}

// A smaller team may be granted, and split the work in another way.
int64_t acc_winograd_scratch(const arithmetic *in, const acc_layer_job *job, int threads) {
  int64_t most = 0;
  for (; threads; threads--) {
    const winograd p = plan_for(in, job, threads);
    most = acc_max(most, ends_of(&p, threads).spare);
  }
  return most;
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

static inline int64_t pixel_at(const winograd *p, corner at) {
  return (at.image * p->job->y.out_size + at.y) * p->job->x.out_size + at.x;
}

INLINE void transform_output(const winograd *p, const int m, int64_t tile, acc_range channels,
                             const float *from) {
  const acc_layer_job *s = p->job;
  const corner at = corner_of(p, tile);
  const int64_t width = s->x.out_size, plane = p->out_plane;
  const int64_t first = pixel_at(p, at);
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

static acc_range tiles_of(const winograd *p, int64_t block) {
  return acc_part((acc_range){0, p->tiles}, p->blocks, block);
}

static acc_range channels_of(const winograd *p, int64_t panel) {
  const int64_t width = p->job->panel;
  return (acc_range){panel * width, acc_min((panel + 1) * width, p->job->out_channels)};
}

// The part of `items` that is among the `count` from `first` on, counted from there.
static acc_range among(acc_range items, int64_t first, int64_t count) {
  return (acc_range){acc_max(items.begin - first, 0), acc_min(items.end - first, count)};
}

static transformed row_of(const winograd *p, float *inputs, int64_t row) {
  return (transformed){(char *)inputs + row * p->job->channels * p->in->bytes,
                       inputs + p->points * p->in_plane / sizeof(float) + row * SCALES};
}

// `rows` counts from the first of the block's tiles, here and below.
static void prepare(const winograd *p, acc_range tiles, acc_range rows, float *inputs,
                    float *spare) {
  for (int64_t row = rows.begin; row < rows.end; row++) {
    p->in->prepare(p, tiles.begin + row, row_of(p, inputs, row), spare);
  }
}

// One pixel of each tile.
static void prefetch_results(const winograd *p, const int64_t *corners, int64_t count, int place,
                             acc_range channels) {
  const acc_layer_job *s = p->job;
  const int64_t offset = place / p->m * s->x.out_size + place % p->m;
  for (int64_t row = 0; row < count; row++) {
    for (int64_t c = channels.begin; c < channels.end; c += LINE) {
      const acc_ahead there = acc_results_at(s, corners[row] + offset, c);
      prefetch_tile(there.c, 0, 0, 1, 1), prefetch_tile(there.addend, 0, 0, 1, 1);
    }
  }
}

static void multiply(const winograd *p, acc_range tiles, int64_t panel, acc_range points,
                     float *inputs, float *products) {
  const void *rows[MAX_BLOCK_TILES];
  int64_t corners[MAX_BLOCK_TILES];
  for (int64_t row = 0; row < acc_length(tiles); row++) {
    rows[row] = row_of(p, inputs, row).points;
    corners[row] = pixel_at(p, corner_of(p, tiles.begin + row));
  }
  const int64_t factors = p->in->is_scaled * acc_round_up(p->job->channels, LINE);
  const char *weights = (const char *)((const float *)p->job->weights.data + factors);
  point_product product = {rows, row_of(p, inputs, 0).scales, acc_length(tiles),
                           .columns = acc_length(channels_of(p, panel))};
  for (product.point = points.begin; product.point < points.end; product.point++) {
    product.weights = weights + (panel * p->points + product.point) * p->point_bytes;
    product.products = products + product.point * p->out_plane;
    if (product.point < p->m * p->m && p->split != BY_POINTS) {
      prefetch_results(p, corners, product.count, product.point, channels_of(p, panel));
    }
    p->in->multiply(p, &product);
  }
}

static void finish(const winograd *p, acc_range tiles, acc_range rows, int64_t panel,
                   const float *products) {
  const acc_range channels = channels_of(p, panel);
  for (int64_t row = rows.begin; row < rows.end; row++) {
    const float *from = products + row * p->job->panel;
    p->m == 2 ? transform_output(p, 2, tiles.begin + row, channels, from)
              : transform_output(p, 4, tiles.begin + row, channels, from);
  }
}

static void do_panel(const winograd *p, acc_range tiles, int64_t panel, float *inputs,
                     float *products) {
  multiply(p, tiles, panel, (acc_range){0, p->points}, inputs, products);
  finish(p, tiles, (acc_range){0, acc_length(tiles)}, panel, products);
}

// An item is a panel of a block, and has products of its own.
static void do_by_points(const winograd *p, const acc_team *team, float *inputs, float *products) {
  const areas each = sizes_of(p);
  const int64_t items = p->blocks * p->panels;
  acc_range mine = acc_share(team, items * p->points);
  for (int64_t item = mine.begin / p->points; item * p->points < mine.end; item++) {
    const int64_t block = item / p->panels;
    multiply(p, tiles_of(p, block), item % p->panels, among(mine, item * p->points, p->points),
             inputs + block * each.inputs, products + item * each.products);
  }
  acc_wait(team);
  mine = acc_share(team, items * p->block);
  for (int64_t item = mine.begin / p->block; item * p->block < mine.end; item++) {
    const acc_range tiles = tiles_of(p, item / p->panels);
    finish(p, tiles, among(mine, item * p->block, acc_length(tiles)), item % p->panels,
           products + item * each.products);
  }
}

void acc_run_winograd(const arithmetic *in, const acc_team *team, const acc_layer_job *job,
                      float *scratch) {
  const winograd p = plan_for(in, job, team->count);
  if (p.tiles == 0) return;
  const areas each = sizes_of(&p), end = ends_of(&p, team->count);
  float *const products = scratch + end.inputs;
  float *const spare = scratch + end.products + team->index * each.spare;
  const float work = (float)p.tiles * p.points * job->channels * job->out_channels;
  if (p.split == BY_BLOCKS) {
    float *const inputs = scratch + team->index * each.inputs;
    acc_queue queue = acc_queue_of(team, p.blocks, work);
    for (int64_t block; (block = acc_take(&queue)) >= 0;) {
      const acc_range tiles = tiles_of(&p, block);
      prepare(&p, tiles, (acc_range){0, acc_length(tiles)}, inputs, spare);
      for (int64_t panel = 0; panel < p.panels; panel++) {
        do_panel(&p, tiles, panel, inputs, products + team->index * each.products);
      }
    }
    return;
  }
  for (int64_t block = 0; block < p.blocks; block++) {
    const acc_range tiles = tiles_of(&p, block);
    prepare(&p, tiles, among(acc_share(team, p.tiles), tiles.begin, acc_length(tiles)),
            scratch + block * each.inputs, spare);
  }
  acc_wait(team);
  if (p.split == BY_POINTS) return do_by_points(&p, team, scratch, products);
  acc_queue queue = acc_queue_of(team, p.blocks * p.panels, work);
  for (int64_t item; (item = acc_take(&queue)) >= 0;) {
    const int64_t block = item / p.panels;
    do_panel(&p, tiles_of(&p, block), item % p.panels, scratch + block * each.inputs,
             products + team->index * each.products);
  }
}

static void prepare_floats(const winograd *p, int64_t tile, transformed to, float *spare) {
  const int64_t plane = p->in_plane / sizeof(float);
  p->m == 2 ? transform_input(p, 2, tile, NULL, (float *)to.points, plane)
            : transform_input(p, 4, tile, NULL, (float *)to.points, plane);
}

static void multiply_floats(const winograd *p, const point_product *product) {
  acc_multiply(&(acc_product){
      .a = (const float *const *)product->rows,
      .a_offset = product->point * (p->in_plane / sizeof(float)),
      .a_step = 1,
      .rows = product->count,
      .taps = 1,
      .depth = p->job->channels,
      .b = (const float *)product->weights,
      .b_stride = p->job->panel,
      .c = product->products,
      .c_stride = p->job->panel,
      .columns = product->columns,
      .is_cold = 1,
  });
}

static const arithmetic FLOATS = {sizeof(float), 0, prepare_floats, multiply_floats};

static void run(const acc_team *team, const void *job, float *scratch) {
  acc_run_winograd(&FLOATS, team, job, scratch);
}

static int64_t scratch_for(const void *job, int threads) {
  return acc_winograd_scratch(&FLOATS, job, threads);
}

const acc_kernel acc_winograd = {run, scratch_for};
