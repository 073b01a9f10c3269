// Direct convolution: a row of codes for each output pixel, in blocks that pass over each panel.
//
// If the kernel sees one pixel, a thread rounds each block just before it multiplies it, and waits
// for no other. Otherwise the team first rounds the whole input.
#include "conv_grid.h"
#include "narrow_conv.h"

#define BLOCK_ROWS 108  // on Zen 3, from 24 up is within 2%

typedef struct {
  code_format format;
  const acc_layer_job *job;
  int is_pointwise;
  int64_t x_taps, depth, panel_bytes;  // adjacent pixels are one tap, of `depth` bytes
  int64_t pixels, pitch;               // of a block's codes, if it has its own
} plan;

static plan plan_for(code_format format, const acc_layer_job *l) {
  plan p = {format, l, l->y.kernel * l->x.kernel == 1 && !l->y.padding && !l->x.padding};
  p.x_taps = l->x.dilation == 1 ? 1 : l->x.kernel;
  p.depth = acc_round_up(l->x.kernel / p.x_taps * l->channels * code_bytes(format), STEP);
  p.panel_bytes = (header_rows(format) * WORD + l->y.kernel * p.x_taps * p.depth) * l->panel;
  p.pixels = l->batch * l->y.out_size * l->x.out_size;
  p.pitch = whole_lines(l->channels * code_bytes(format)) |
            LINE_BYTES;  // odd, to use every set of the cache
  return p;
}

static int64_t bytes_per_thread(const plan *p) { return acc_min(BLOCK_ROWS, p->pixels) * p->pitch; }

static int64_t scratch_for(code_format format, const acc_layer_job *l, int threads) {
  const plan p = plan_for(format, l);
  return p.is_pointwise ? threads * bytes_per_thread(&p)
                        : acc_images_at(format, l, threads, NULL).bytes;
}

typedef struct {
  const void *codes[BLOCK_ROWS];
  float scales[BLOCK_ROWS + LANES];
  int32_t zeros[BLOCK_ROWS + LANES];
} block;

typedef struct {
  int64_t image, y, x;
} place;

static place place_of(const acc_layer_job *l, int64_t pixel) {
  const int64_t line = pixel / l->x.out_size;
  return (place){line / l->y.out_size, line % l->y.out_size, pixel % l->x.out_size};
}

static inline void advance(const acc_layer_job *l, place *at) {
  if (++at->x == l->x.out_size) at->x = 0, at->y++;
  if (at->y == l->y.out_size) at->y = 0, at->image++;
}

static inline const float *input_at(const acc_layer_job *l, place at) {
  const int64_t *strides = l->input.strides;
  return acc_row(&l->input, at.image) + at.y * l->y.stride * strides[2] +
         at.x * l->x.stride * strides[3];
}

static void round_block(const plan *p, acc_range pixels, char *codes, block *b) {
  const float *rows[BLOCK_ROWS];
  place at = place_of(p->job, pixels.begin);
  for (int64_t row = 0; row < acc_length(pixels); row++, advance(p->job, &at)) {
    rows[row] = input_at(p->job, at), b->codes[row] = codes + row * p->pitch;
  }
  acc_round_rows(p->format, p->job, rows, acc_length(pixels), codes, p->pitch,
                 (scalings){b->scales, b->zeros});
}

static void point_at_images(const plan *p, acc_range pixels, const rounded_images *images,
                            block *b) {
  const acc_layer_job *l = p->job;
  const int64_t step = l->x.stride * l->channels * code_bytes(p->format);
  place at = place_of(l, pixels.begin);
  for (int64_t row = 0; row < acc_length(pixels); row++, advance(l, &at)) {
    const int64_t line = at.image * images->height + at.y * l->y.stride;
    b->codes[row] = images->codes + line * images->line_bytes + at.x * step;
    b->scales[row] = images->scalings.scales[at.image];
    b->zeros[row] = images->scalings.zeros[at.image];
  }
}

// A panel's arithmetic hides the next panel's weights, or a part of the next block's input.
static acc_ahead ahead_of(const plan *p, const acc_cell *cell, int64_t panel) {
  const acc_layer_job *l = p->job;
  const int64_t panels = acc_length(cell->panels);
  const int is_last = panel + 1 == cell->panels.end;
  const int is_cold = cell->is_first || !acc_stays_in_cache(panels * p->panel_bytes);
  acc_ahead ahead = is_last ? acc_results_at(l, cell->rows.end, cell->panels.begin * l->panel)
                            : acc_results_at(l, cell->rows.begin, (panel + 1) * l->panel);
  if (is_cold && !is_last) {
    ahead.memory = (const char *)l->weights.data + (panel + 1) * p->panel_bytes;
    ahead.bytes = p->panel_bytes;
  } else if (acc_reads_in_order(l)) {
    const int64_t parts = is_cold ? 1 : panels, part = is_cold ? 0 : panel - cell->panels.begin;
    const float *input = (const float *)l->input.data + cell->next_rows.begin * l->channels;
    ahead.bytes = acc_length(cell->next_rows) * l->channels * sizeof(float) / parts;
    ahead.memory = (const char *)input + part * ahead.bytes;
  }
  return ahead;
}

static void multiply_panel(const plan *p, const acc_cell *cell, int64_t panel, int64_t line_bytes,
                           const block *b) {
  const acc_layer_job *l = p->job;
  const int64_t pixel = cell->rows.begin, column = panel * l->panel;
  const code_product product = {
      .a = b->codes,
      .rows = acc_length(cell->rows),
      .y_taps = l->y.kernel,
      .x_taps = p->x_taps,
      .y_step = l->y.dilation * line_bytes,
      .x_step = l->x.dilation * l->channels * code_bytes(p->format),
      .depth = p->depth,
      .scales = b->scales,
      .zeros = b->zeros,
      .scales_step = 1,
      .b = (const char *)l->weights.data + panel * p->panel_bytes,
      .panel = l->panel,
      .ahead = ahead_of(p, cell, panel),
      .c = acc_row(&l->output, pixel) + column,
      .c_stride = l->output.strides[0],
      .columns = acc_min(l->panel, l->out_channels - column),
      .bias = l->bias.data ? (const float *)l->bias.data + column : NULL,
      .addend = l->residual.data ? acc_row(&l->residual, pixel) + column : NULL,
      .addend_stride = l->residual.strides[0],
      .low = l->low,
      .high = l->high,
  };
  acc_multiply_codes(p->format, &product);
  acc_finish(&l->epilogue, cell->rows, (acc_range){column, column + product.columns});
}

static void run(code_format format, const acc_team *team, const acc_layer_job *l, char *scratch) {
  const plan p = plan_for(format, l);
  if (p.pixels == 0) return;
  rounded_images images = {0};
  if (!p.is_pointwise) {
    images = acc_images_at(format, l, team->count, scratch);
    acc_round_images(format, team, l, &images);
  }
  const acc_work work = {
      .rows = p.pixels,
      .panels = acc_ceildiv(l->out_channels, l->panel),
      .block = BLOCK_ROWS,
      .multiply = (float)p.panel_bytes / (2 * sizeof(vec)),
      .prepare = p.is_pointwise ? 2.0f * l->channels / LANES : 0,
      .panel_bytes = p.panel_bytes,
      .row_bytes = (l->channels + l->out_channels) * sizeof(float),
  };
  const acc_grid grid = acc_grid_for(&work, team->count);
  acc_queue queue = acc_queue_for(team, &grid, &work);
  block b;
  acc_cell cell = {0};
  for (int64_t item, number = -1, ready = -1; (item = acc_take(&queue)) >= 0;) {
    if (item / grid.panels_each != number)
      cell = acc_cell_of(&grid, number = item / grid.panels_each);
    const int64_t panel = cell.panels.begin + item % grid.panels_each;
    if (acc_length(cell.rows) == 0 || panel >= cell.panels.end) continue;
    if (cell.rows.begin != ready && p.is_pointwise) {
      round_block(&p, cell.rows, scratch + team->index * bytes_per_thread(&p), &b);
    } else if (cell.rows.begin != ready) {
      point_at_images(&p, cell.rows, &images, &b);
    }
    ready = cell.rows.begin;
    multiply_panel(&p, &cell, panel, images.line_bytes, &b);
  }
}

#define KERNEL(name, format)                                                     \
  static void run_##name(const acc_team *team, const void *job, float *memory) { \
    run(format, team, job, (char *)memory);                                      \
  }                                                                              \
  static int64_t scratch_##name(const void *job, int threads) {                  \
    return scratch_for(format, job, threads) / sizeof(float);                    \
  }                                                                              \
  const acc_kernel acc_conv_##name = {run_##name, scratch_##name}

KERNEL(bf16, BF16);
KERNEL(int16, INT16);
KERNEL(int8, INT8);
