// Batched products. Each thread packs a panel of the right matrix, and reads the left in place.
#include "gemm.h"

#define BLOCK_ROWS 240

static int64_t scratch_for(const void *job, int threads) {
  return threads * acc_round_up(((const acc_matmul_job *)job)->depth * MAX_PANEL, LINE);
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
    if (panel != last_packed) {
      const float *first = acc_matrix(&job->right, outer, inner) + column * right[3];
      acc_pack(first, right[2], right[3], job->depth, columns, 1, packed, MAX_PANEL);
    }
    const float *table[BLOCK_ROWS];
    acc_point_at_rows(table, acc_matrix(&job->left, outer, inner) + row * left[2], left[2], rows);
    const int64_t out_row = matrix * job->rows + row;
    acc_multiply(&(acc_product){
        .a = table,
        .a_step = left[3],
        .rows = rows,
        .taps = 1,
        .depth = job->depth,
        .b = packed,
        .b_stride = MAX_PANEL,
        .c = acc_row(&job->output, out_row) + column,
        .c_stride = job->output.strides[0],
        .columns = columns,
    });
    acc_finish(&job->epilogue, (acc_range){out_row, out_row + rows},
               (acc_range){column, column + columns});
    at += rows, last_packed = panel;
  }
}

const acc_kernel acc_matmul = {run, scratch_for};
