// Batched products. Each thread packs a panel of the right matrix, and reads the left in place.
#include "gemm.h"

#define BLOCK_ROWS 240
#define MAX_DEPTH 8192  // packed at once, which bounds the scratch

static int64_t scratch_for(const void *job, int threads) {
  const int64_t depth = acc_min(((const acc_matmul_job *)job)->depth, MAX_DEPTH);
  return threads * acc_round_up(depth * MAX_PANEL, LINE);
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_matmul_job *job = data;
  const int64_t *left = job->left.strides, *right = job->right.strides;
  const int64_t panels = acc_ceildiv(job->columns, MAX_PANEL);
  float *packed = scratch + scratch_for(job, team->index);
  // The work is every row of every panel of every matrix.
  const acc_range mine = acc_share(team, job->outer * job->inner * panels * job->rows);
  for (int64_t at = mine.begin, last_packed = -1; at < mine.end;) {
    const int64_t panel = at / job->rows, row = at % job->rows, matrix = panel / panels;
    const int64_t outer = matrix / job->inner, inner = matrix % job->inner;
    const int64_t column = panel % panels * MAX_PANEL,
                  columns = acc_min(MAX_PANEL, job->columns - column);
    const int64_t rows = acc_min(acc_min(job->rows - row, mine.end - at), BLOCK_ROWS);
    const float *table[BLOCK_ROWS];
    acc_point_at_rows(table, acc_matrix(&job->left, outer, inner) + row * left[2], left[2], rows);
    const int64_t out_row = matrix * job->rows + row;
    float *output = acc_row(&job->output, out_row) + column;
    for (int64_t k = 0; k == 0 || k < job->depth; k += MAX_DEPTH) {
      const int64_t depth = acc_min(job->depth - k, MAX_DEPTH);
      if (panel != last_packed || depth < job->depth) {
        const float *first =
            acc_matrix(&job->right, outer, inner) + k * right[2] + column * right[3];
        acc_pack(first, right[2], right[3], depth, columns, 1, packed, MAX_PANEL);
      }
      acc_multiply(&(acc_product){
          .a = table,
          .a_offset = k * left[3],
          .a_step = left[3],
          .rows = rows,
          .taps = 1,
          .depth = depth,
          .b = packed,
          .b_stride = MAX_PANEL,
          .c = output,
          .c_stride = job->output.strides[0],
          .columns = columns,
          .addend = k ? output : NULL,
          .addend_stride = job->output.strides[0],
      });
    }
    acc_finish(&job->epilogue, (acc_range){out_row, out_row + rows},
               (acc_range){column, column + columns});
    at += rows, last_packed = panel;
  }
}

const acc_kernel acc_matmul = {run, scratch_for};
