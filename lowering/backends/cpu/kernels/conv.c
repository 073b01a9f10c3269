// Direct convolution as a matrix product: a row for each output pixel, and no copy of the input.
//
// Pixels are taken in blocks whose input stays in cache while every panel of weights passes.
// Threads split the pixels or, when the weights are the larger operand, the panels.
#include "gemm.h"

#ifndef BLOCK_BYTES
#define BLOCK_BYTES (384 * 1024)
#endif
#ifndef MAX_BLOCK_ROWS
#define MAX_BLOCK_ROWS 240
#endif

// A pixel's input as runs of adjacent floats. With no padding or dilation along x, the pixels
// under one row of the kernel are adjacent, and make a single run.
typedef struct {
  int64_t per_row, taps, depth;
} runs;

static runs runs_of(const acc_window *s) {
  const int merged = s->x.padding == 0 && s->x.dilation == 1;
  const int64_t per_row = merged ? 1 : s->x.kernel;
  return (runs){per_row, s->y.kernel * per_row, s->channels * s->x.kernel / per_row};
}

// Each thread has a run of zeros to stand for the padding, then its block's table of pointers.
static int64_t floats_per_thread(runs r) {
  return acc_aligned(r.depth) + acc_aligned(r.taps * MAX_BLOCK_ROWS * sizeof(float *) / sizeof(float));
}

int64_t acc_conv_scratch(const acc_window *shape, int threads) {
  return threads * floats_per_thread(runs_of(shape));
}

static void point_at_input(const acc_window *s, runs r, const float *input, const float *zeros,
                           acc_range pixels, const float **table) {
  const int64_t rows = pixels.end - pixels.begin;
  int64_t x = pixels.begin % s->x.out_size, y = pixels.begin / s->x.out_size % s->y.out_size;
  int64_t image = pixels.begin / s->x.out_size / s->y.out_size;
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t i = 0; i < s->y.kernel; i++) {
      const int64_t from_y = y * s->y.stride - s->y.padding + i * s->y.dilation;
      for (int64_t j = 0; j < r.per_row; j++) {
        const int64_t from_x = x * s->x.stride - s->x.padding + j * s->x.dilation;
        const int inside = from_y >= 0 && from_y < s->y.size && from_x >= 0 && from_x < s->x.size;
        const int64_t pixel = (image * s->y.size + from_y) * s->x.size + from_x;
        table[(i * r.per_row + j) * rows + row] = inside ? input + pixel * s->channels : zeros;
      }
    }
    if (++x < s->x.out_size) continue;
    x = 0;
    if (++y == s->y.out_size) y = 0, image++;
  }
}

void acc_conv(const acc_team *team, const acc_window *s, const float *input, const float *weights,
              const acc_epilogue *epilogue, float *output, float *scratch) {
  const runs r = runs_of(s);
  float *zeros = scratch + team->index * floats_per_thread(r);
  const float **table = (const float **)(zeros + acc_aligned(r.depth));
  if (s->y.padding || s->x.padding) memset(zeros, 0, r.depth * sizeof(float));

  const int64_t all_pixels = s->batch * s->y.out_size * s->x.out_size;
  const int64_t all_panels = acc_ceildiv(s->out_channels, PANEL);
  const int even_panels = all_panels % team->count == 0 || all_panels >= 4 * team->count;
  const int few_pixels = all_pixels < TILE_ROWS * team->count;
  const int split_panels = few_pixels || (even_panels && all_pixels < s->out_channels * r.taps);
  const acc_range pixels = split_panels ? (acc_range){0, all_pixels} : acc_share(team, all_pixels);
  const acc_range panels = split_panels ? acc_share(team, all_panels) : (acc_range){0, all_panels};

  const int64_t fitting = BLOCK_BYTES / (r.depth * (int64_t)sizeof(float));
  const int64_t most = acc_min(acc_max(fitting, 10 * TILE_ROWS), MAX_BLOCK_ROWS);
  const int64_t blocks = acc_ceildiv(pixels.end - pixels.begin, most);
  for (int64_t index = 0; index < blocks; index++) {
    acc_range block = acc_part(pixels.end - pixels.begin, blocks, index);
    block.begin += pixels.begin, block.end += pixels.begin;
    point_at_input(s, r, input, zeros, block, table);
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
      const int64_t channel = panel * PANEL, at = block.begin * s->out_channels + channel;
      acc_epilogue here = *epilogue;
      here.bias += channel;
      if (here.residual) here.residual += at;
      acc_multiply(&(acc_product){
          .a = table,
          .rows = block.end - block.begin,
          .taps = r.taps,
          .depth = r.depth,
          .b = weights + channel * r.taps * r.depth,
          .c = output + at,
          .c_stride = s->out_channels,
          .columns = acc_min(PANEL, s->out_channels - channel),
          .epilogue = &here,
      });
    }
  }
}
