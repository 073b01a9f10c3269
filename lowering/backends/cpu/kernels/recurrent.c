// Recurrent layers. A thread multiplies the state by all the gates of its own units, and opens them
// at once, so the team waits only for the new state: once a step.
//
// Threads keep the same panels from step to step, so the weights stay in their caches.
#include "gemm.h"
#include "vecmath.h"

#define BLOCK_ROWS 48
#define MOST_GATES 4
#define WORTH_A_WAIT 16384  // multiply-adds in a step

static int64_t gates_of(const acc_recurrent_job *job) {
  return job->kind == ACC_LSTM ? 4 : job->kind == ACC_GRU ? 3 : 1;
}

// The fewest units whose gates fill whole panels.
static int64_t block_units(const acc_recurrent_job *job) {
  int64_t units = LANES;
  while (units * gates_of(job) % job->panel) units += LANES;
  return units;
}

static int64_t scratch_for(const void *job, int threads) {
  return threads * BLOCK_ROWS * block_units(job) * gates_of(job);
}

static void multiply_state(const acc_recurrent_job *job, const acc_view *state, acc_range rows,
                           acc_range columns, float *products) {
  const float *table[BLOCK_ROWS];
  acc_point_at_rows(table, acc_row(state, rows.begin), state->strides[0], acc_length(rows));
  for (int64_t column = columns.begin; column < columns.end; column += job->panel) {
    acc_multiply(&(acc_product){
        .a = table,
        .a_step = 1,
        .rows = acc_length(rows),
        .taps = 1,
        .depth = job->units,
        .b = (const float *)job->weights.data + column * job->units,
        .b_stride = job->panel,
        .c = products + column - columns.begin,
        .c_stride = acc_length(columns),
        .columns = acc_min(job->panel, columns.end - column),
        .bias = job->bias.data ? (const float *)job->bias.data + column : NULL,
    });
  }
}

// One vector of units of one sequence. `carried` is an LSTM's cell, or else the state.
static void open_gates(const acc_recurrent_job *job, const float *from_input, const vec *h,
                       const float *carried, int64_t count, float *cell, float *state) {
  vec x[MOST_GATES] = {vec_load_some(from_input, count)};
  if (job->kind == ACC_RNN_TANH) return vec_store_some(state, vec_tanh(x[0] + h[0]), count);
  if (job->kind == ACC_RNN_RELU) {
    return vec_store_some(state, vec_at_least(x[0] + h[0], vec_splat(0)), count);
  }
  for (int64_t gate = 1; gate < gates_of(job); gate++) {
    x[gate] = vec_load_some(from_input + gate * job->units, count);
  }
  const vec before = vec_load_some(carried, count);
  const vec first = vec_sigmoid(x[0] + h[0]), kept = vec_sigmoid(x[1] + h[1]);
  if (job->kind == ACC_LSTM) {
    const vec memory = kept * before + first * vec_tanh(x[2] + h[2]);
    vec_store_some(cell, memory, count);
    vec_store_some(state, vec_sigmoid(x[3] + h[3]) * vec_tanh(memory), count);
  } else {
    const vec fresh = vec_tanh(x[2] + first * h[2]);
    vec_store_some(state, fresh + kept * (before - fresh), count);
  }
}

static acc_view state_after(const acc_recurrent_job *job, int64_t step) {
  return (acc_view){acc_row(&job->output, step), {job->output.strides[1]}};
}

// One step, for some units of some sequences.
static void advance(const acc_recurrent_job *job, int64_t done, acc_range rows, acc_range units,
                    float *products) {
  const int64_t gates = gates_of(job), step = job->is_reversed ? job->steps - 1 - done : done;
  const acc_view next = state_after(job, step),
                 state =
                     done ? state_after(job, step + (job->is_reversed ? 1 : -1)) : job->first_state;
  const int has_cell = job->kind == ACC_LSTM;
  const acc_view *carried = !has_cell ? &state : done ? &job->cell : &job->first_cell;
  multiply_state(job, &state, rows, (acc_range){units.begin * gates, units.end * gates}, products);
  const vec *from_state = (const vec *)products;
  for (int64_t row = rows.begin; row < rows.end; row++) {
    for (int64_t unit = units.begin; unit < units.end; unit += LANES, from_state += gates) {
      open_gates(job, acc_matrix(&job->gates, step, row) + unit, from_state,
                 acc_row(carried, row) + unit, job->units - unit,
                 has_cell ? acc_row(&job->cell, row) + unit : NULL, acc_row(&next, row) + unit);
    }
  }
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_recurrent_job *job = data;
  const int64_t block = block_units(job), padded = acc_round_up(job->units, LANES);
  const int64_t items = acc_ceildiv(padded, block) * job->batch;
  const int is_shared = job->batch * gates_of(job) * job->units * job->units >= WORTH_A_WAIT;
  const acc_range mine =
      is_shared ? acc_share(team, items) : (acc_range){0, team->index ? 0 : items};
  float *products = scratch + scratch_for(job, team->index);
  for (int64_t done = 0; done < job->steps; done++) {
    if (done && is_shared) acc_wait(team);
    for (int64_t at = mine.begin, count; at < mine.end; at += count) {
      const int64_t row = at % job->batch, unit = at / job->batch * block;
      count = acc_min(acc_min(job->batch - row, mine.end - at), BLOCK_ROWS);
      advance(job, done, (acc_range){row, row + count},
              (acc_range){unit, acc_min(unit + block, padded)}, products);
    }
  }
}

const acc_kernel acc_recurrent = {run, scratch_for};
