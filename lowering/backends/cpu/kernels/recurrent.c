// LSTM and GRU. At each step the team multiplies the state by the weights, then opens the gates.
//
// Threads keep the same panels from step to step, so the weights stay in their caches.
#include "gemm.h"
#include "vecmath.h"

#define BLOCK_ROWS 96

static int64_t all_gates(const acc_recurrent_job *job) {
  return (job->first_cell.data ? 4 : 3) * job->units;
}

static int64_t scratch_for(const void *data, int threads) {
  const acc_recurrent_job *job = data;
  return job->batch * all_gates(job);
}

static void multiply_state(const acc_team *team, const acc_recurrent_job *job,
                           const acc_view *state, float *products) {
  const int64_t width = all_gates(job);
  const acc_range columns = acc_share_in(team, width, job->panel);
  for (int64_t row = 0; row < job->batch; row += BLOCK_ROWS) {
    const float *table[BLOCK_ROWS];
    const int64_t rows = acc_min(BLOCK_ROWS, job->batch - row);
    acc_point_at_rows(table, acc_row(state, row), state->strides[0], rows);
    for (int64_t column = columns.begin; column < columns.end; column += job->panel) {
      acc_multiply(&(acc_product){
          .a = table,
          .a_step = 1,
          .rows = rows,
          .taps = 1,
          .depth = job->units,
          .b = (const float *)job->weights.data + column * job->units,
          .b_stride = job->panel,
          .c = products + row * width + column,
          .c_stride = width,
          .columns = acc_min(job->panel, width - column),
          .bias = job->bias.data ? (const float *)job->bias.data + column : NULL,
      });
    }
  }
}

// One vector of units of one sequence. `carried` is an LSTM's cell, or a GRU's state.
static void open_gates(const acc_recurrent_job *job, const float *from_input,
                       const float *from_state, const float *carried, int64_t count, float *cell,
                       float *state) {
  vec x[4], h[4];
  for (int64_t gate = 0; gate * job->units < all_gates(job); gate++) {
    x[gate] = vec_load_some(from_input + gate * job->units, count);
    h[gate] = vec_load_some(from_state + gate * job->units, count);
  }
  const vec before = vec_load_some(carried, count);
  const vec first = vec_sigmoid(x[0] + h[0]), kept = vec_sigmoid(x[1] + h[1]);
  if (cell) {
    const vec memory = kept * before + first * vec_tanh(x[2] + h[2]);
    vec_store_some(cell, memory, count);
    vec_store_some(state, vec_sigmoid(x[3] + h[3]) * vec_tanh(memory), count);
  } else {
    const vec fresh = vec_tanh(x[2] + first * h[2]);
    vec_store_some(state, fresh + kept * (before - fresh), count);
  }
}

static void run(const acc_team *team, const void *data, float *products) {
  const acc_recurrent_job *job = data;
  const int64_t vectors = acc_ceildiv(job->units, LANES);
  const acc_range mine = acc_share(team, job->batch * vectors);
  acc_view state = job->first_state;
  for (int64_t done = 0; done < job->steps; done++) {
    const int64_t step = job->is_reversed ? job->steps - 1 - done : done;
    const acc_view next = {acc_row(&job->output, step), {job->output.strides[1]}};
    const acc_view *carried = !job->first_cell.data ? &state : done ? &job->cell : &job->first_cell;
    multiply_state(team, job, &state, products);
    acc_wait(team);
    for (int64_t item = mine.begin; item < mine.end; item++) {
      const int64_t row = item / vectors, unit = item % vectors * LANES;
      open_gates(job, acc_matrix(&job->gates, step, row) + unit,
                 products + row * all_gates(job) + unit, acc_row(carried, row) + unit,
                 job->units - unit, job->first_cell.data ? acc_row(&job->cell, row) + unit : NULL,
                 acc_row(&next, row) + unit);
    }
    acc_wait(team);
    state = next;
  }
}

const acc_kernel acc_recurrent = {run, scratch_for};
