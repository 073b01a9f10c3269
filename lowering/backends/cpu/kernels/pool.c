// Max and mean pooling, a vector of channels at a time.
#include <math.h>

#include "kernels.h"
#include "vec.h"

#define GROUP 4  // vectors reduced side by side, to hide the latency of each step

// The cells of one window along one axis that are inside the image, and its size as a divisor.
typedef struct {
  int64_t begin, end, step, divisor;
} span;

static span span_of(const acc_axis *axis, acc_pool_kind kind, int64_t at) {
  if (kind == ACC_POOL_ADAPTIVE_MEAN) {
    const int64_t begin = at * axis->size / axis->out_size;
    const int64_t end = acc_ceildiv((at + 1) * axis->size, axis->out_size);
    return (span){begin, end, 1, end - begin};
  }
  const int64_t step = axis->dilation, start = at * axis->stride - axis->padding;
  const int64_t stop = acc_min(start + (axis->kernel - 1) * step + 1, axis->size + axis->padding);
  const int64_t begin = start < 0 ? start + acc_ceildiv(-start, step) * step : start;
  const int64_t end = acc_min(stop, axis->size);
  return (span){begin, end, step, kind == ACC_POOL_MEAN_WITH_PADDING ? stop - start : end - begin};
}

// `count` channels, at most `vectors` vectors' worth, of one output pixel.
INLINE void reduce(const acc_window *s, const int is_max, const int vectors, span y, span x,
                   const float *image, float *to, int64_t count) {
  vec result[GROUP];
  UNROLL for (int v = 0; v < vectors; v++) result[v] = vec_splat(is_max ? -INFINITY : 0);
  for (int64_t i = y.begin; i < y.end; i += y.step) {
    for (int64_t j = x.begin; j < x.end; j += x.step) {
      const float *cell = image + (i * s->x.size + j) * s->channels;
      UNROLL for (int v = 0; v < vectors; v++) {
        const vec value = vec_load_some(cell + v * LANES, count - v * LANES);
        result[v] = is_max ? vec_max(result[v], value) : result[v] + value;
      }
    }
  }
  UNROLL for (int v = 0; v < vectors; v++) {
    if (!is_max) result[v] /= (float)(y.divisor * x.divisor);
    vec_store_some(to + v * LANES, result[v], count - v * LANES);
  }
}

INLINE void pool_pixel(const acc_window *s, const int is_max, span y, span x, acc_range channels,
                       const float *image, float *to) {
  int64_t c = channels.begin;
  for (; c + GROUP * LANES <= channels.end; c += GROUP * LANES) {
    reduce(s, is_max, GROUP, y, x, image + c, to + c, GROUP * LANES);
  }
  for (; c < channels.end; c += LANES) reduce(s, is_max, 1, y, x, image + c, to + c, channels.end - c);
}

void acc_pool(const acc_team *team, const acc_window *s, acc_pool_kind kind, const float *input,
              float *output) {
  acc_range lines = {0, s->batch * s->y.out_size}, channels = {0, s->channels};
  if (lines.end >= team->count) {
    lines = acc_share(team, lines.end);
  } else {  // global pooling of one image
    const acc_range vectors = acc_share(team, acc_ceildiv(s->channels, LANES));
    channels = (acc_range){vectors.begin * LANES, acc_min(vectors.end * LANES, s->channels)};
  }
  for (int64_t line = lines.begin; line < lines.end; line++) {
    const float *image = input + line / s->y.out_size * s->y.size * s->x.size * s->channels;
    const span y = span_of(&s->y, kind, line % s->y.out_size);
    for (int64_t at = 0; at < s->x.out_size; at++) {
      const span x = span_of(&s->x, kind, at);
      float *to = output + (line * s->x.out_size + at) * s->channels;
      kind == ACC_POOL_MAX ? pool_pixel(s, 1, y, x, channels, image, to)
                           : pool_pixel(s, 0, y, x, channels, image, to);
    }
  }
}
