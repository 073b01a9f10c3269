// A linear layer in fp32. It is a convolution, unless it has so few rows that it waits for memory.
// Then each thread takes turns among panels that are far apart, as streams.h explains.
#include "gemm.h"
#include "streams.h"

#define FEW_ROWS 4
#define LEAST_WEIGHTS (32 * 1024)  // fewer are likely to be in cache
#define TURN 4                     // inputs

typedef float sums[FEW_ROWS][MAX_PANEL];

static int is_streamed(const acc_layer_job *l) {
  return l->x.size > 0 && l->x.size <= FEW_ROWS && l->channels * l->out_channels >= LEAST_WEIGHTS;
}

static void begin(const acc_layer_job *l, int64_t first, sums sum) {
  for (int64_t i = 0; i < l->panel; i += LANES) {
    const int64_t count = l->bias.data ? l->out_channels - first - i : 0;
    const vec bias =
        count > 0 ? vec_load_some((const float *)l->bias.data + first + i, count) : (vec){0};
    for (int64_t row = 0; row < l->x.size; row++) vec_store(sum[row] + i, bias);
  }
}

static void finish(const acc_layer_job *l, int64_t first, sums sum) {
  for (int64_t row = 0; row < l->x.size; row++) {
    for (int64_t at = first; at < acc_min(first + l->panel, l->out_channels); at += LANES) {
      const int64_t count = l->out_channels - at;
      vec y = vec_load(sum[row] + (at - first));
      if (l->residual.data) y += vec_load_some(acc_row(&l->residual, row) + at, count);
      y = vec_clamp(y, vec_splat(l->low), vec_splat(l->high));
      vec_store_some(acc_row(&l->output, row) + at, y, count);
    }
  }
}

// Add the products of `count` inputs from `k`, for panels that are `apart` floats apart.
INLINE void take_turns(const acc_layer_job *l, const float *weights, int64_t apart, int streams,
                       sums sum[STREAMS], int64_t k, const int count) {
  const int64_t panel = l->panel;
  for (int64_t row = 0; row < l->x.size; row++) {
    const float *input = (const float *)l->input.data + row * l->input.strides[3] + k;
    vec x[TURN];
    UNROLL for (int j = 0; j < count; j++) x[j] = vec_splat(input[j]);
    for (int stream = 0; stream < streams; stream++) {
      const float *from = weights + stream * apart + k * panel;
      UNROLL for (int i = 0; i < MAX_PANEL; i += LANES) {
        if (i == panel) break;
        vec y = vec_load(sum[stream][row] + i);
        UNROLL for (int j = 0; j < count; j++) {
          acc_read_on(from + j * panel + i);
          y = vec_fma(x[j], vec_load(from + j * panel + i), y);
        }
        vec_store(sum[stream][row] + i, y);
      }
    }
  }
}

static void stream_panels(const acc_layer_job job, acc_range panels) {
  const acc_layer_job *l = &job;  // which the stores cannot change
  const int64_t apart = acc_ceildiv(acc_length(panels), STREAMS), floats = l->panel * l->channels;
  acc_open_stream((const float *)l->weights.data + panels.begin * floats);
  for (int64_t first = panels.begin; first < panels.begin + apart; first++) {
    const float *weights = (const float *)l->weights.data + first * floats;
    const int streams = acc_ceildiv(panels.end - first, apart);
    _Alignas(64) sums sum[STREAMS];
    for (int i = 0; i < streams; i++) begin(l, (first + i * apart) * l->panel, sum[i]);
    int64_t k = 0;
    for (; k + TURN <= l->channels; k += TURN) {
      take_turns(l, weights, apart * floats, streams, sum, k, TURN);
    }
    for (; k < l->channels; k++) take_turns(l, weights, apart * floats, streams, sum, k, 1);
    for (int i = 0; i < streams; i++) finish(l, (first + i * apart) * l->panel, sum[i]);
  }
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_layer_job *l = job;
  if (!is_streamed(l)) return acc_conv.run(team, job, scratch);
  const acc_range all = {0, acc_ceildiv(l->out_channels, l->panel)};
  const int64_t bytes = l->panel * l->channels * sizeof(float);
  const int64_t each = acc_streamed_parts(acc_ceildiv(all.end, team->count), bytes);
  acc_queue queue = acc_queue_of(team, team->count * each, each > 1 ? __builtin_inff() : 0);
  for (int64_t item; (item = acc_take(&queue)) >= 0;) {
    const acc_range panels = acc_part(all, team->count * each, item);
    if (acc_length(panels) == 0) continue;
    stream_panels(*l, panels);
    const acc_range columns = {panels.begin * l->panel,
                               acc_min(panels.end * l->panel, l->out_channels)};
    acc_finish(&l->epilogue, (acc_range){0, l->x.size}, columns);
  }
}

static int64_t scratch_for(const void *job, int threads) { return acc_conv.scratch(job, threads); }

const acc_kernel acc_linear = {run, scratch_for};
