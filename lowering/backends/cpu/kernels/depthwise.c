// Convolution in which a vector of output channels reads the same vector of input channels.
//
// A strip of neighbouring outputs is summed in registers, so each input is loaded once for all the
// taps of a row. In a group of several channels, the sums change lanes to meet each input.
#include "kernels.h"
#include "vec.h"

#define STRIP 7  // with seven weights and an input, this fills sixteen registers
#define MAX_WIDTH 7

typedef struct {
  const float *image;
  int64_t top, left;  // the input cell under the first tap of the first output
  acc_range taps;     // the rows of the kernel that are inside the image
  int64_t pixel;      // of the first output
  acc_range kept;     // the outputs to store
} strip;

// Only the first and the last `width / 2` cells may be padding.
INLINE void add_row(const acc_layer_job *l, const strip *s, const int width, const int stride,
                    const float *line, const float *weights, const int64_t lanes, vec sum[STRIP]) {
  const int length = (STRIP - 1) * stride + width;
  const int64_t step = l->input.strides[3];
  int64_t offset = s->left * step;
  vec w[MAX_WIDTH];
  UNROLL for (int k = 0; k < width; k++) w[k] = vec_load(weights + k * LANES);
  UNROLL for (int at = 0; at < length; at++, offset += step) {
    if (at < width / 2 && s->left + at < 0) continue;
    if (at >= length - width / 2 && s->left + at >= l->x.size) continue;
    vec x = vec_load_some(line + offset, lanes);
    KEEP_IN_A_REGISTER(x);
    UNROLL for (int i = 0; i < STRIP; i++) {
      const int k = at - i * stride;
      if (k >= 0 && k < width) sum[i] = vec_fma(x, w[k], sum[i]);
    }
  }
}

INLINE void add_any_row(const acc_layer_job *l, const strip *s, const float *line,
                        const float *weights, const int64_t lanes, vec sum[STRIP]) {
  for (int64_t k = 0; k < l->x.kernel; k++) {
    const vec w = vec_load(weights + k * LANES);
    UNROLL for (int i = 0; i < STRIP; i++) {
      const int64_t cell = s->left + i * l->x.stride + k * l->x.dilation;
      if (cell < 0 || cell >= l->x.size) continue;
      sum[i] = vec_fma(vec_load_some(line + cell * l->input.strides[3], lanes), w, sum[i]);
    }
  }
}

// `width` is 0 for a kernel of any width, stride, padding and dilation.
INLINE void convolve(const acc_layer_job *l, const strip *s, const int width, const int stride,
                     int64_t c, const int64_t lanes) {
  const int64_t group = l->channels, row_floats = (width ?: l->x.kernel) * LANES;
  const float *weights =
      (const float *)l->weights.data + c / LANES * group * l->y.kernel * row_floats;
  const vec bias = l->bias.data ? vec_load_some((const float *)l->bias.data + c, lanes) : (vec){0};
  vec sum[STRIP];
  UNROLL for (int i = 0; i < STRIP; i++) sum[i] = bias;

  for (int distance = 0;; distance++, weights += l->y.kernel * row_floats) {
    for (int64_t row = s->taps.begin; row < s->taps.end; row++) {
      const float *line = s->image + (s->top + row * l->y.dilation) * l->input.strides[2] + c;
      width ? add_row(l, s, width, stride, line, weights + row * row_floats, lanes, sum)
            : add_any_row(l, s, line, weights + row * row_floats, lanes, sum);
    }
    if (group == 1) break;
    const int next = (distance + 1) & (group - 1);
    UNROLL for (int i = 0; i < STRIP; i++) sum[i] = vec_swap(sum[i], distance ^ next);
    if (next == 0) break;
  }

  const vec low = vec_splat(l->low), high = vec_splat(l->high);
  const acc_range kept = s->kept;
  const int is_whole = acc_length(kept) == STRIP;
  if (l->residual.data) {
    UNROLL for (int i = 0; i < STRIP; i++) {
      if (i >= kept.begin && i < kept.end)
        sum[i] += vec_load_some(acc_row(&l->residual, s->pixel + i) + c, lanes);
    }
  }
  const int64_t step = l->output.strides[0];
  float *out = acc_row(&l->output, s->pixel) + c;
  UNROLL for (int i = 0; i < STRIP; i++) {
    if (is_whole || (i >= kept.begin && i < kept.end))
      vec_store_some(out + i * step, vec_clamp(sum[i], low, high), lanes);
  }
}

typedef void strip_function(const acc_layer_job *, const strip *, acc_range);

#define DEFINE(width, stride)                                                              \
  static void strip_##width##_by_##stride(const acc_layer_job *l, const strip *s,          \
                                          acc_range channels) {                            \
    int64_t c = channels.begin;                                                            \
    for (; c + LANES <= channels.end; c += LANES) convolve(l, s, width, stride, c, LANES); \
    if (c < channels.end) convolve(l, s, width, stride, c, channels.end - c);              \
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

static void convolve_line(const acc_layer_job *l, int64_t line, acc_range channels) {
  strip_function *const function = function_for(&l->x);
  const int64_t top = line % l->y.out_size * l->y.stride - l->y.padding, width = l->x.out_size;
  strip s = {acc_row(&l->input, line / l->y.out_size), top, .taps = {0, l->y.kernel}};
  while (top + s.taps.begin * l->y.dilation < 0) s.taps.begin++;
  while (top + (s.taps.end - 1) * l->y.dilation >= l->y.size) s.taps.end--;
  for (int64_t done = 0; done < width; done += STRIP) {
    const int64_t x = acc_max(acc_min(done, width - STRIP), 0);  // the last overlaps the one before
    s.left = x * l->x.stride - l->x.padding;
    s.pixel = line * width + x;
    s.kept = (acc_range){done - x, acc_min(STRIP, width)};
    function(l, &s, channels);
    acc_finish(&l->epilogue, (acc_range){s.pixel + s.kept.begin, s.pixel + s.kept.end}, channels);
  }
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_layer_job *l = job;
  const int64_t lines = l->batch * l->y.out_size, channels = l->groups * l->channels;
  // Few pixels of many channels are split as the layer before is likely to have split them.
  if (lines < team->count || lines * l->x.out_size < channels) {
    const acc_range mine = acc_share_in(team, channels, LANES);
    for (int64_t line = 0; line < lines; line++) convolve_line(l, line, mine);
    return;
  }
  const float work =
      (float)lines * l->x.out_size * channels * l->channels * l->y.kernel * l->x.kernel;
  acc_queue queue = acc_queue_of(team, lines, work);
  for (int64_t line; (line = acc_take(&queue)) >= 0;)
    convolve_line(l, line, (acc_range){0, channels});
}

const acc_kernel acc_depthwise = {run};
