// Direct convolution as a matrix product: a row for each output pixel, and no copy of the input.
//
// Pixels are taken in blocks, over which every panel of weights passes. Threads split the pixels,
// the panels or both, whichever moves less memory.
#include "gemm.h"

#define BLOCK_ROWS 240       // on Zen 5, ResNet-50 and BERT are within 2% from 48 up
#define TABLE_ENTRIES 16384  // the most pointers for a block, unless one pixel needs more
// Layers that all split their pixels leave each activation in one core's cache. Fetching one from
// another core costs about this many weights, which are prefetched.
#define FOREIGN_COST 8

// A pixel's input as runs of adjacent floats. Where the pixels under one row of the kernel are
// adjacent, and none is padding, they make a single run.
typedef struct {
  int64_t per_row, taps, depth, block;
} runs;

static runs runs_of(const acc_layer_job *l) {
  const int is_dense = l->input.strides[3] * l->x.dilation == l->channels;
  const int64_t per_row = is_dense && l->x.padding == 0 ? 1 : l->x.kernel;
  const int64_t taps = l->z.kernel * l->y.kernel * per_row;
  const int64_t block = acc_max(acc_min(TABLE_ENTRIES / taps, BLOCK_ROWS), 1);
  return (runs){per_row, taps, l->channels * l->x.kernel / per_row, block};
}

// Each thread has a run of zeros to stand for the padding, then its block's table of pointers.
static int64_t zeros_for(const acc_layer_job *l, runs r) {
  const int is_padded = l->z.padding || l->y.padding || l->x.padding;
  return is_padded ? acc_round_up((l->groups - 1) * l->channels + r.depth, LINE) : 0;
}

static int64_t floats_per_thread(const acc_layer_job *l, runs r) {
  return zeros_for(l, r) + acc_round_up(r.taps * r.block * sizeof(float *) / sizeof(float), LINE);
}

static int64_t scratch_for(const void *job, int threads) {
  return threads * floats_per_thread(job, runs_of(job));
}

static inline int64_t cell_of(const acc_axis *axis, int64_t place, int64_t tap) {
  return place * axis->stride + tap * axis->dilation - axis->padding;
}

static inline int is_inside(const acc_axis *axis, int64_t cell) {
  return cell >= 0 && cell < axis->size;
}

// One tap's pointers for some neighbouring pixels. `line` is null if it is padding.
static inline void point_along(const acc_layer_job *l, const float *line, const float *zeros,
                               int64_t tap, acc_range pixels, const float **entry) {
  const int64_t stride = l->x.stride, step = l->input.strides[3];
  const uint64_t size = line ? l->x.size : 0;
  int64_t cell = cell_of(&l->x, pixels.begin, tap);
  for (int64_t left = acc_length(pixels); left; left--, cell += stride) {
    *entry++ = (uint64_t)cell < size ? line + cell * step : zeros;
  }
}

static void point_at_input(const acc_layer_job *l, runs r, const float *zeros, acc_range pixels,
                           const float **table) {
  const int64_t *strides = l->input.strides, rows = acc_length(pixels);
  int64_t x = pixels.begin % l->x.out_size, y = pixels.begin / l->x.out_size;
  int64_t z = y / l->y.out_size, image = z / l->z.out_size;
  y %= l->y.out_size, z %= l->z.out_size;
  for (int64_t row = 0; row < rows;) {
    const acc_range along = {x, acc_min(l->x.out_size, x + rows - row)};
    const float **entry = table + row;
    for (int64_t i = 0; i < l->z.kernel; i++) {
      for (int64_t j = 0; j < l->y.kernel; j++) {
        const int64_t from_z = cell_of(&l->z, z, i), from_y = cell_of(&l->y, y, j);
        const float *line = NULL;
        if (is_inside(&l->z, from_z) && is_inside(&l->y, from_y)) {
          line = acc_matrix(&l->input, image, from_z) + from_y * strides[2];
        }
        for (int64_t k = 0; k < r.per_row; k++, entry += rows)
          point_along(l, line, zeros, k, along, entry);
      }
    }
    row += acc_length(along), x = 0;
    if (++y == l->y.out_size) y = 0, z++;
    if (z == l->z.out_size) z = 0, image++;
  }
}

// Into how many parts to split the columns. The other factor of the team splits the pixels.
static int column_parts(const acc_layer_job *l, runs r, int64_t pixels, int threads) {
  int best = 1;
  float least = __builtin_inff();
  for (int parts = 1; parts <= threads; parts++) {
    if (threads % parts) continue;
    const float weights = (float)l->groups * l->out_channels * r.taps * r.depth / parts;
    const float inputs =
        (float)acc_ceildiv(pixels, threads / parts) * r.depth * acc_ceildiv(l->groups, parts);
    const float foreign =
        (float)pixels / threads * l->groups * (l->channels + l->out_channels) * (parts - 1) / parts;
    const float cost = weights + inputs + FOREIGN_COST * foreign;
    if (cost < least) least = cost, best = parts;
  }
  return best;
}

// What one thread does of one panel of one block. A panel on the border of two threads' columns is
// split by its rows.
typedef struct {
  int64_t group, first;  // `first` is the panel's first channel in its group
  acc_range rows;        // of the block
} piece;

// `columns` counts elements column by column, with each group padded to whole vectors.
static piece piece_of(const acc_layer_job *l, acc_range columns, int64_t rows, int64_t index) {
  const int64_t padded = acc_round_up(l->out_channels, LANES),
                panels = acc_ceildiv(padded, l->panel);
  const int64_t start = columns.begin / rows,
                panel = start / padded * panels + start % padded / l->panel + index;
  piece p = {panel / panels, panel % panels * l->panel};
  const int64_t width = acc_min(l->panel, padded - p.first),
                before = (p.group * padded + p.first) * rows;
  p.rows.begin = acc_max(columns.begin - before, 0) / width;
  p.rows.end = acc_min(acc_max(columns.end - before, 0) / width, rows);
  return p;
}

static void multiply_piece(const acc_layer_job *l, runs r, const float **table, acc_range block,
                           piece p, acc_ahead ahead) {
  const int64_t pixel = block.begin + p.rows.begin, column = p.group * l->out_channels + p.first;
  const int64_t columns = acc_min(l->panel, l->out_channels - p.first);
  const int64_t packed_before = p.group * acc_round_up(l->out_channels, l->panel) + p.first;
  acc_multiply(&(acc_product){
      .a = table + p.rows.begin,
      .a_stride = acc_length(block),
      .a_offset = p.group * l->channels,
      .a_step = 1,
      .rows = acc_length(p.rows),
      .taps = r.taps,
      .depth = r.depth,
      .b = (const float *)l->weights.data + packed_before * r.taps * r.depth,
      .b_stride = l->panel,
      .c = acc_row(&l->output, pixel) + column,
      .c_stride = l->output.strides[0],
      .columns = columns,
      .bias = l->bias.data ? (const float *)l->bias.data + column : NULL,
      .addend = l->residual.data ? acc_row(&l->residual, pixel) + column : NULL,
      .addend_stride = l->residual.strides[0],
      .clamps = l->low > -__builtin_inff() || l->high < __builtin_inff(),
      .low = l->low,
      .high = l->high,
      .is_cold = !ahead.bytes,
      .ahead = ahead,
  });
  acc_finish(&l->epilogue, (acc_range){pixel, block.begin + p.rows.end},
             (acc_range){column, column + columns});
}

// For a thread that has all the panels of blocks that follow each other. After its first, weights
// that are few need no prefetching, and the next block's input takes their place.
static acc_ahead ahead_of(const acc_layer_job *l, acc_range block, int64_t panel, int64_t panels,
                          int has_weights) {
  const int is_last = panel + 1 == panels;
  acc_ahead ahead =
      acc_results_at(l, is_last ? block.end : block.begin, is_last ? 0 : (panel + 1) * l->panel);
  if (has_weights && acc_reads_in_order(l)) {
    ahead.bytes = acc_length(block) * l->channels * sizeof(float) / panels;
    ahead.memory = (const char *)((const float *)l->input.data + block.end * l->channels) +
                   panel * ahead.bytes;
  }
  return ahead;
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_layer_job *l = job;
  const runs r = runs_of(l);
  float *zeros = scratch + team->index * floats_per_thread(l, r);
  const float **table = (const float **)(zeros + zeros_for(l, r));
  memset(zeros, 0, zeros_for(l, r) * sizeof(float));

  const acc_range pixels = {0, l->batch * l->z.out_size * l->y.out_size * l->x.out_size};
  const int parts = column_parts(l, r, pixels.end, team->count), row_parts = team->count / parts;
  const int64_t own_pixels = acc_ceildiv(pixels.end, row_parts);
  const int64_t blocks = acc_ceildiv(own_pixels, r.block);  // of each thread
  const int64_t width = l->groups * acc_round_up(l->out_channels, LANES);
  const int64_t panels = l->groups * acc_ceildiv(l->out_channels, l->panel);
  // A thread's columns hold the narrow last panels of groups in proportion, and a part of two more.
  const int64_t pieces = acc_min(panels, acc_ceildiv(panels, parts) + 3);
  const float work = (float)pixels.end * width * r.taps * r.depth;
  const int64_t bytes = own_pixels * (l->channels + l->out_channels) * sizeof(float);
  const int streams = parts == 1 && l->groups == 1 && !acc_stays_in_cache(bytes);
  const int has_few_weights = acc_stays_in_cache(2 * width * r.taps * r.depth * sizeof(float));
  acc_queue queue = acc_queue_of(team, team->count * blocks * pieces, work);
  for (int64_t item, pointed_at = -1; (item = acc_take(&queue)) >= 0;) {
    const int64_t owner = item / pieces / blocks,
                  number = owner / parts * blocks + item / pieces % blocks;
    const acc_range block = acc_part(pixels, row_parts * blocks, number);
    const int64_t rows = acc_length(block);
    if (rows == 0) continue;
    const piece p = piece_of(l, acc_part((acc_range){0, width * rows}, parts, owner % parts), rows,
                             item % pieces);
    if (acc_length(p.rows) <= 0) continue;
    if (number != pointed_at) point_at_input(l, r, zeros, block, table);
    pointed_at = number;
    const int has_weights = has_few_weights && number % blocks;
    multiply_piece(
        l, r, table, block, p,
        streams ? ahead_of(l, block, item % pieces, panels, has_weights) : (acc_ahead){0});
  }
}

const acc_kernel acc_conv = {run, scratch_for};
