// A product for each group of rows, with that group's weights: the experts of a mixture.
//
// The groups' sizes are data, and most may be empty, so the whole team shares each one.
#include "gemm.h"

#define BLOCK_ROWS 240

static void multiply_group(const acc_team *team, const acc_grouped_job *job, int64_t group,
                           acc_range all, void *unused) {
  const int64_t panels = acc_ceildiv(job->columns, job->panel), count = acc_length(all);
  const acc_range mine = acc_share(team, panels * count);
  for (int64_t at = mine.begin, rows; at < mine.end; at += rows) {
    const int64_t row = all.begin + at % count, column = at / count * job->panel;
    rows = acc_min(acc_min(all.end - row, mine.end - at), BLOCK_ROWS);
    const float *table[BLOCK_ROWS];
    acc_point_at_rows(table, acc_row(&job->input, row), job->input.strides[0], rows);
    acc_multiply(&(acc_product){
        .a = table,
        .a_step = 1,
        .rows = rows,
        .taps = 1,
        .depth = job->depth,
        .b = (const float *)job->weights.data + (group * panels * job->panel + column) * job->depth,
        .b_stride = job->panel,
        .c = acc_row(&job->output, row) + column,
        .c_stride = job->output.strides[0],
        .columns = acc_min(job->panel, job->columns - column),
        .is_cold = 1,
    });
  }
}

void acc_each_group(const acc_team *team, const acc_grouped_job *job, void *context,
                    acc_group_product *multiply) {
  const int32_t *ends = job->ends.data;
  int64_t done = 0;
  for (int64_t group = 0; group < job->groups; group++) {
    const acc_range rows = {done, acc_max(acc_min(ends[group], job->rows), done)};
    if (acc_length(rows)) multiply(team, job, group, rows, context);
    done = rows.end;
  }
  const acc_range rest = acc_part((acc_range){done, job->rows}, team->count, team->index);
  for (int64_t row = rest.begin; row < rest.end; row++) {
    memset(acc_row(&job->output, row), 0, job->columns * sizeof(float));
  }
}

static void run(const acc_team *team, const void *job, float *scratch) {
  acc_each_group(team, job, NULL, multiply_group);
}

const acc_kernel acc_grouped = {run};
