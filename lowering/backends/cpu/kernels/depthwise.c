// Convolution in which a vector of output channels reads the same vector of input channels.
//
// A strip of neighbouring outputs is summed in registers, so each input is loaded once for all the
// taps of a row. In a group of several channels, lanes are swapped to meet each other's weights.
#include "kernels.h"
#include "vec.h"

#define STRIP 7  // with seven weights and an input, this fills sixteen registers

typedef struct {
  const float *image;
  int64_t top, left;  // the input cell under the first tap of the first output
  acc_range taps;     // the rows of the kernel that are inside the image
  int64_t pixel, count;
} strip;

// `width` is 0 for a kernel of any width, stride and dilation.
INLINE void convolve(const acc_layer_job *l, const strip *s, const int width, const int stride,
                     const int mixes, int64_t c, const int64_t lanes) {
  const int64_t line_step = l->input.strides[2], step = l->input.strides[3];
  const int64_t group = mixes ? l->channels : 1, taps = width ?: l->x.kernel, left = s->left;
  const uint64_t size = l->x.size;
  const float *weights = (const float *)l->weights.data + (c * l->y.kernel + s->taps.begin * LANES) * group * taps;
  const vec bias = l->bias.data ? vec_load_some((const float *)l->bias.data + c, lanes) : (vec){0};
  vec sum[STRIP];
  UNROLL for (int i = 0; i < STRIP; i++) sum[i] = bias;

  for (int64_t row = s->taps.begin; row < s->taps.end; row++) {
    const float *line = s->image + (s->top + row * l->y.dilation) * line_step + c;
    for (int other = 0; other < group; other++, weights += taps * LANES) {
      if (width) {
        vec w[7];
        UNROLL for (int k = 0; k < width; k++) w[k] = vec_load(weights + k * LANES);
        UNROLL for (int at = 0; at < (STRIP - 1) * stride + width; at++) {
          if (__builtin_expect((uint64_t)(left + at) >= size, 0)) continue;
          vec x = vec_load_some(line + (left + at) * step, lanes);
          if (mixes) x = vec_swap(x, other);
          UNROLL for (int i = 0; i < STRIP; i++) {
            const int k = at - i * stride;
            if (k >= 0 && k < width) sum[i] = vec_fma(x, w[k], sum[i]);
          }
        }
        continue;
      }
      for (int64_t k = 0; k < taps; k++) {
        const vec w = vec_load(weights + k * LANES);
        UNROLL for (int i = 0; i < STRIP; i++) {
          const int64_t cell = left + i * l->x.stride + k * l->x.dilation;
          if ((uint64_t)cell >= size) continue;
          sum[i] = vec_fma(vec_swap(vec_load_some(line + cell * step, lanes), other), w, sum[i]);
        }
      }
    }
  }

  const vec low = vec_splat(l->low), high = vec_splat(l->high);
  const int64_t count = s->count, out_step = l->output.strides[0];
  if (l->residual.data) {
    UNROLL for (int i = 0; i < STRIP; i++) {
      if (i < count) sum[i] += vec_load_some(acc_row(&l->residual, s->pixel + i) + c, lanes);
    }
  }
  float *out = acc_row(&l->output, s->pixel) + c;
  UNROLL for (int i = 0; i < STRIP; i++) {
    if (i < count) vec_store_some(out + i * out_step, vec_clamp(sum[i], low, high), lanes);
  }
}

typedef void strip_function(const acc_layer_job *, const strip *, acc_range);

#define DEFINE(name, width, stride, mixes)                                         \
  static void name(const acc_layer_job *l, const strip *s, acc_range channels) {   \
    int64_t c = channels.begin;                                                    \
    for (; c + LANES <= channels.end; c += LANES) convolve(l, s, width, stride, mixes, c, LANES); \
    if (c < channels.end) convolve(l, s, width, stride, mixes, c, channels.end - c); \
  }
DEFINE(any_strip, 0, 0, 1)
DEFINE(mixed_3_by_1, 3, 1, 1)
DEFINE(mixed_3_by_2, 3, 2, 1)
DEFINE(strip_3_by_1, 3, 1, 0)
DEFINE(strip_3_by_2, 3, 2, 0)
DEFINE(strip_5_by_1, 5, 1, 0)
DEFINE(strip_5_by_2, 5, 2, 0)
DEFINE(strip_7_by_1, 7, 1, 0)
DEFINE(strip_7_by_2, 7, 2, 0)

static strip_function *function_for(const acc_layer_job *l) {
  static strip_function *const known[2][8][3] = {
      [0][3] = {NULL, strip_3_by_1, strip_3_by_2},
      [0][5] = {NULL, strip_5_by_1, strip_5_by_2},
      [0][7] = {NULL, strip_7_by_1, strip_7_by_2},
      [1][3] = {NULL, mixed_3_by_1, mixed_3_by_2},
  };
  if (l->x.dilation > 1 || l->x.kernel > 7 || l->x.stride > 2) return any_strip;
  return known[l->channels > 1][l->x.kernel][l->x.stride] ?: any_strip;
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_layer_job *l = job;
  strip_function *const function = function_for(l);
  acc_range lines = {0, l->batch * l->y.out_size}, channels = {0, l->groups * l->channels};
  // Few pixels of many channels are split as the layer before is likely to have split them.
  if (lines.end < team->count || lines.end * l->x.out_size < channels.end) {
    channels = acc_share_in(team, channels.end, LANES);
  } else {
    lines = acc_share(team, lines.end);
  }
  for (int64_t line = lines.begin; line < lines.end; line++) {
    const int64_t top = line % l->y.out_size * l->y.stride - l->y.padding;
    strip s = {acc_row(&l->input, line / l->y.out_size), top, .taps = {0, l->y.kernel}};
    while (top + s.taps.begin * l->y.dilation < 0) s.taps.begin++;
    while (top + (s.taps.end - 1) * l->y.dilation >= l->y.size) s.taps.end--;
    for (int64_t x = 0; x < l->x.out_size; x += STRIP) {
      s.left = x * l->x.stride - l->x.padding;
      s.pixel = line * l->x.out_size + x;
      s.count = acc_min(STRIP, l->x.out_size - x);
      function(l, &s, channels);
      acc_finish(&l->epilogue, (acc_range){s.pixel, s.pixel + s.count}, channels);
    }
  }
}

const acc_kernel acc_depthwise = {run};
