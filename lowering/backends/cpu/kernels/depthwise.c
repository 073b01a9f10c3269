// Convolution in which a vector of output channels reads the same vector of input channels.
//
// A strip of neighbouring outputs is summed in registers, so each input is loaded once for all the
// taps of a row. In a group of several channels, the sums change lanes to meet each input.
#include "ahead.h"

#define STRIP 7  // with seven weights and an input, this fills sixteen registers
#define MAX_WIDTH 7
#define MANY_CHANNELS 30   // for each pixel: about where acc_conv begins to split its columns
#define FOREIGN_COST 0.5f  // of a line that another core made, beyond that of its arithmetic

// A strip does so little for each vector of channels that all else is worked out beforehand.
typedef struct {
  acc_axis x;
  int64_t group;
  int64_t left, rows;  // the cell under the first tap, and the kernel's rows that are in the image
  const float *line, *weights, *bias;           // `line` and `weights` are for the first such row
  int64_t cell_step, line_step, kernel_floats;  // the last is for one vector and one distance
  float *output;
  int64_t output_step;
  float low, high;
  const char *next_input, *next_output;  // what the next line adds, or null if that is in cache
} strip;

// As many bytes as one vector of a strip's pixels.
INLINE void prefetch_strip(const char **next) {
  UNROLL for (int at = 0; at < STRIP * sizeof(vec); at += LINE_BYTES)
      __builtin_prefetch(*next + at, 0, 2);
  *next += STRIP * sizeof(vec);
}

INLINE void prefetch_lines(strip *s, const int stride) {
  if (!s->next_input) return;
  UNROLL for (int i = 0; i < stride * stride; i++) prefetch_strip(&s->next_input);
  prefetch_strip(&s->next_output);
}

// Only the first and the last `width / 2` cells may be padding.
INLINE void add_row(const strip *s, const int width, const int stride, const float *line,
                    const float *weights, const int64_t lanes, vec sum[STRIP]) {
  const int length = (STRIP - 1) * stride + width;
  int64_t offset = s->left * s->cell_step;
  vec w[MAX_WIDTH];
  UNROLL for (int k = 0; k < width; k++) w[k] = vec_load(weights + k * LANES);
  UNROLL for (int at = 0; at < length; at++, offset += s->cell_step) {
    if (at < width / 2 && s->left + at < 0) continue;
    if (at >= length - width / 2 && s->left + at >= s->x.size) continue;
    vec x = vec_load_some(line + offset, lanes);
    KEEP_IN_A_REGISTER(x);
    UNROLL for (int i = 0; i < STRIP; i++) {
      const int k = at - i * stride;
      if (k >= 0 && k < width) sum[i] = vec_fma(x, w[k], sum[i]);
    }
  }
}

INLINE void add_any_row(const strip *s, const float *line, const float *weights,
                        const int64_t lanes, vec sum[STRIP]) {
  for (int64_t k = 0; k < s->x.kernel; k++) {
    const vec w = vec_load(weights + k * LANES);
    UNROLL for (int i = 0; i < STRIP; i++) {
      const int64_t cell = s->left + i * s->x.stride + k * s->x.dilation;
      if (cell < 0 || cell >= s->x.size) continue;
      sum[i] = vec_fma(vec_load_some(line + cell * s->cell_step, lanes), w, sum[i]);
    }
  }
}

// `width` is 0 for a kernel of any width, stride, padding and dilation, over any number of outputs.
INLINE void convolve(const strip *s, const int width, const int stride, const int64_t group,
                     int64_t c, const int64_t lanes) {
  const float *kernel = s->weights + (uint64_t)c / LANES * group * s->kernel_floats;
  const vec bias = s->bias ? vec_load_some(s->bias + c, lanes) : (vec){0};
  vec sum[STRIP];
  UNROLL for (int i = 0; i < STRIP; i++) sum[i] = bias;

  for (int distance = 0;; distance++, kernel += s->kernel_floats) {
    for (int64_t row = 0; row < s->rows; row++) {
      const float *line = s->line + row * s->line_step + c,
                  *weights = kernel + row * (width ?: s->x.kernel) * LANES;
      width ? add_row(s, width, stride, line, weights, lanes, sum)
            : add_any_row(s, line, weights, lanes, sum);
    }
    if (group == 1) break;
    const int next = (distance + 1) & (group - 1);
    UNROLL for (int i = 0; i < STRIP; i++) sum[i] = vec_swap(sum[i], distance ^ next);
    if (next == 0) break;
  }

  const vec low = vec_splat(s->low), high = vec_splat(s->high);
  float *output = s->output + c;
  UNROLL for (int i = 0; i < STRIP; i++, output += s->output_step) {
    if (width || i < s->x.out_size) vec_store_some(output, vec_clamp(sum[i], low, high), lanes);
  }
}

// Along a line of outputs. The last strip overlaps the one before.
INLINE void slide(strip s, const int width, const int stride, acc_range channels) {
  float *const first = s.output;
  for (int64_t done = 0; done < s.x.out_size; done += STRIP) {
    const int64_t x = acc_max(acc_min(done, s.x.out_size - STRIP), 0);
    s.left = x * s.x.stride - s.x.padding, s.output = first + x * s.output_step;
    int64_t c = channels.begin;
    if (s.group == 1) {
      for (; c + LANES <= channels.end; c += LANES)
        prefetch_lines(&s, stride), convolve(&s, width, stride, 1, c, LANES);
    }
    for (; c + LANES <= channels.end; c += LANES)
      prefetch_lines(&s, stride), convolve(&s, width, stride, s.group, c, LANES);
    if (c < channels.end) convolve(&s, width, stride, s.group, c, channels.end - c);
  }
}

typedef void strip_function(const strip *, acc_range);

#define DEFINE(width, stride)                                                   \
  static void strip_##width##_by_##stride(const strip *s, acc_range channels) { \
    slide(*s, width, stride, channels);                                         \
  }
#define ENTRY(width, stride) [width][stride] = strip_##width##_by_##stride,
#define SHAPES(X) X(0, 0) X(3, 1) X(3, 2) X(5, 1) X(5, 2) X(7, 1) X(7, 2)
SHAPES(DEFINE)
static strip_function *const STRIPS[MAX_WIDTH + 1][3] = {SHAPES(ENTRY)};

static strip_function *function_for(const acc_axis *x) {
  const int is_usual = x->kernel <= MAX_WIDTH && x->stride <= 2 && x->dilation == 1 &&
                       x->padding <= x->kernel / 2 && x->out_size >= STRIP;
  return (is_usual ? STRIPS[x->kernel][x->stride] : NULL) ?: STRIPS[0][0];
}

static void convolve_line(const acc_layer_job *l, int64_t line, acc_range channels, int streams) {
  const acc_axis *y = &l->y;
  const int64_t top = line % y->out_size * y->stride - y->padding, width = l->x.out_size;
  acc_range taps = {0, y->kernel};
  while (top + taps.begin * y->dilation < 0) taps.begin++;
  while (top + (taps.end - 1) * y->dilation >= y->size) taps.end--;
  const int64_t *strides = l->input.strides;
  strip s = {
      .x = l->x,
      .group = l->channels,
      .rows = acc_length(taps),
      .line =
          acc_row(&l->input, line / y->out_size) + (top + taps.begin * y->dilation) * strides[2],
      .weights = (const float *)l->weights.data + taps.begin * l->x.kernel * LANES,
      .bias = l->bias.data,
      .cell_step = strides[3],
      .line_step = y->dilation * strides[2],
      .kernel_floats = y->kernel * l->x.kernel * LANES,
      .output = acc_row(&l->output, line * width),
      .output_step = l->output.strides[0],
      .low = l->low,
      .high = l->high,
  };
  if (streams) {
    s.next_input = (const char *)(s.line + s.rows * s.line_step);
    s.next_output = (const char *)(s.output + width * s.output_step);
  }
  function_for (&l->x)(&s, channels);
  acc_finish(&l->epilogue, (acc_range){line * width, (line + 1) * width}, channels);
}

// Into how many parts to split the channels, in whole cache lines. The rest of the team splits the
// lines. Where it costs little, that is as the layer before is likely to have been split.
static int64_t channel_parts(const acc_layer_job *l, int64_t lines, int64_t units, int threads) {
  const int is_deep = units * LINE > MANY_CHANNELS * lines * l->x.out_size;
  int64_t best = 1;
  float least = __builtin_inff();
  for (int64_t parts = 1; parts <= acc_min(threads, units); parts++) {
    const int64_t bands = threads / parts;
    const float foreign = 1 - 1.0f / (is_deep ? bands : parts);
    const float cost =
        acc_ceildiv(lines, bands) * acc_ceildiv(units, parts) * (1 + FOREIGN_COST * foreign);
    if (cost < least) least = cost, best = parts;
  }
  return best;
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_layer_job *l = job;
  const int64_t lines = l->batch * l->y.out_size, channels = l->groups * l->channels;
  const int64_t units = acc_ceildiv(channels, LINE),
                parts = channel_parts(l, lines, units, team->count);
  if (parts > 1) {
    const int64_t bands = team->count / parts, band = team->index / parts;
    const acc_range its = acc_part((acc_range){0, units}, parts, team->index % parts);
    const acc_range mine = acc_part((acc_range){0, lines}, bands, band);
    for (int64_t line = mine.begin; band < bands && line < mine.end; line++) {
      convolve_line(l, line, (acc_range){its.begin * LINE, acc_min(its.end * LINE, channels)}, 0);
    }
    return;
  }
  const float work =
      (float)lines * l->x.out_size * channels * l->channels * l->y.kernel * l->x.kernel;
  const int64_t bytes = l->batch * l->y.size * l->x.size * channels * sizeof(float);
  const int streams = l->input.strides[3] == channels && !acc_stays_in_cache(bytes / team->count);
  acc_queue queue = acc_queue_of(team, lines, work);
  for (int64_t line; (line = acc_take(&queue)) >= 0;)
    convolve_line(l, line, (acc_range){0, channels}, streams);
}

const acc_kernel acc_depthwise = {run};
