// The experts of a mixture in fewer bits. Each that has rows is a narrow linear layer.
#include "narrow.h"

typedef struct {
  const acc_kernel *layer;
  float *scratch;
} runner;

static acc_narrow_job layer_of(const acc_grouped_job *job, int64_t group, acc_range rows) {
  return (acc_narrow_job){
      .input = {acc_row(&job->input, rows.begin), {job->input.strides[0]}},
      .output = {acc_row(&job->output, rows.begin), {job->output.strides[0]}},
      .weights = {acc_row(&job->weights, group)},
      .rows = acc_length(rows),
      .inputs = job->depth,
      .outputs = job->columns,
      .low = -__builtin_inff(),
      .high = __builtin_inff(),
  };
}

static void multiply(const acc_team *team, const acc_grouped_job *job, int64_t group,
                     acc_range rows, void *context) {
  const runner *with = context;
  const acc_narrow_job layer = layer_of(job, group, rows);
  if (rows.begin) acc_wait(team);  // until the layer before has done with the scratch
  with->layer->run(team, &layer, with->scratch);
}

#define KERNEL(name)                                                              \
  static void run_##name(const acc_team *team, const void *job, float *scratch) { \
    acc_each_group(team, job, &(runner){&acc_##name, scratch}, multiply);         \
  }                                                                               \
  static int64_t scratch_for_##name(const void *data, int threads) {              \
    const acc_grouped_job *job = data;                                            \
    const acc_narrow_job largest = layer_of(job, 0, (acc_range){0, job->rows});   \
    return acc_##name.scratch(&largest, threads);                                 \
  }                                                                               \
  const acc_kernel acc_##name##_grouped = {run_##name, scratch_for_##name}

KERNEL(fp16);
KERNEL(bf16);
KERNEL(int8);
KERNEL(int4);
