// Winograd's convolution in 16-bit integers. Each point of each tile is rounded with a scale of its
// own, and so is each point of each output's weights.
#include "narrow_conv.h"
//
#include "../winograd.h"

static void prepare(const winograd *p, int64_t tile, transformed to, float *spare) {
  const float *factors = p->job->weights.data, *rows[MAX_POINTS];
  const int64_t plane = spare_plane(p->job);
  p->m == 2 ? transform_input(p, 2, tile, factors, spare, plane)
            : transform_input(p, 4, tile, factors, spare, plane);
  acc_point_at_rows(rows, spare, plane, p->points);
  acc_round_rows(INT16, p->job, rows, p->points, to.points, p->in_plane, (scalings){to.scales});
}

static void multiply(const winograd *p, const point_product *product) {
  code_product codes;  // clearing the fields that a bare product lacks would take a while
  codes.a = product->rows, codes.rows = product->count, codes.offset = product->point * p->in_plane;
  codes.y_taps = codes.x_taps = 1, codes.y_step = codes.x_step = 0;
  codes.depth = p->job->channels * code_bytes(INT16);
  codes.scales = product->scales + product->point, codes.scales_step = SCALES;
  codes.b = product->weights, codes.panel = p->job->panel;
  codes.ahead = (acc_ahead){.memory = product->weights + p->point_bytes, p->point_bytes};
  codes.c = product->products, codes.c_stride = p->job->panel, codes.columns = product->columns;
  codes.is_bare = 1, codes.bias = NULL, codes.addend_stride = 0;
  acc_multiply_codes(INT16, &codes);
}

static const arithmetic CODES = {sizeof(int16_t), 1, prepare, multiply};

static void run(const acc_team *team, const void *job, float *scratch) {
  acc_run_winograd(&CODES, team, job, scratch);
}

static int64_t scratch_for(const void *job, int threads) {
  return acc_winograd_scratch(&CODES, job, threads);
}

const acc_kernel acc_winograd_int16 = {run, scratch_for};
