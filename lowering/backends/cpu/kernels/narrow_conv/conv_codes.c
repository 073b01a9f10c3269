// Rounding activations to codes, as acc/ir/filters.py and acc/ir/winograd.py define it.
#include <float.h>

#include "narrow_conv.h"

#define INT8_STEPS 255
#define INT16_MOST 8191  // either way
#define SIGN 0x80000000u
#define TOGETHER 4  // vectors whose spans are found at once, and that make one vector of int8

// The least and the largest of some floats and 0, lane by lane. As unsigned integers the most
// negative float is the largest, and as signed ones the most positive is. A NaN beats both.
typedef struct {
  vec_bits low;
  vec_int high;
} span;

INLINE span empty_span(void) { return (span){SIGN + (vec_bits){0}}; }

INLINE span joined(span a, span b) {
#if defined(X86)
  const vec_bits low = (vec_bits)X86(max_epu32)((integers)a.low, (integers)b.low);
#else
  const vec_bits low =
      (vec_bits)ints_maximum((vec_int)(a.low ^ SIGN), (vec_int)(b.low ^ SIGN)) ^ SIGN;
#endif
  return (span){low, ints_maximum(a.high, b.high)};
}

// For int16, `high` is the largest size, and `low` is never read.
INLINE span widened(const code_format format, span s, vec x) {
  KEEP_IN_A_REGISTER(x);
  return joined(
      s, (span){(vec_bits)x, (vec_int)(format == INT16 ? (vec_bits)x & ~SIGN : (vec_bits)x)});
}

#define EVEN(lane) (2 * lane)
#define ODD(lane) (2 * lane + 1)

// Neighbouring lanes are joined: those of `a` make the first half, and those of `b` the second.
INLINE span folded(span a, span b) {
  return joined((span){SHUFFLE(a.low, b.low, EVEN), SHUFFLE(a.high, b.high, EVEN)},
                (span){SHUFFLE(a.low, b.low, ODD), SHUFFLE(a.high, b.high, ODD)});
}

// Lane i is all of row i's span, or the last row's if there are fewer.
INLINE span span_of_each(const code_format format, const float *const *rows, int64_t count,
                         int64_t channels) {
  span quarters[LANES / TOGETHER];
  UNROLL for (int q = 0; q < LANES / TOGETHER; q++) {
    quarters[q] = empty_span();
    if (q * TOGETHER >= count) continue;
    const float *row[TOGETHER];
    span s[TOGETHER];
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      row[i] = rows[acc_min(q * TOGETHER + i, count - 1)], s[i] = empty_span();
    }
    int64_t at = 0;
    for (; at + LANES <= channels; at += LANES) {
      UNROLL for (int i = 0; i < TOGETHER; i++) s[i] = widened(format, s[i], vec_load(row[i] + at));
    }
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      if (at < channels) s[i] = widened(format, s[i], vec_load_some(row[i] + at, channels - at));
    }
    quarters[q] = folded(folded(s[0], s[1]), folded(s[2], s[3]));
  }
#if LANES == 16
  return folded(folded(quarters[0], quarters[1]), folded(quarters[2], quarters[3]));
#elif LANES == 8
  return folded(quarters[0], quarters[1]);
#else
  return quarters[0];
#endif
}

typedef struct {
  vec scale, factor;
  vec_int zero;
} scaling;

// With a value that is not finite, the scale alone makes every result NaN.
INLINE scaling scaling_for(const code_format format, span s) {
  const vec low = (vec)s.low, high = (vec)s.high;
  const vec step = format == INT16 ? high / INT16_MOST : high / INT8_STEPS - low / INT8_STEPS;
  const vec scale = vec_at_least(step, vec_splat(FLT_MIN)) + (step - step), factor = 1 / scale;
  if (format == INT16) return (scaling){scale, factor};
  const vec lowest = vec_where(vec_eq(scale, scale), low * factor, (vec){0});
  return (scaling){scale, factor, LOWEST_CODE - vec_nearest(lowest)};
}

static inline int has_spans(code_format format, const acc_layer_job *l) {
  return format != BF16 && !l->is_whole;
}

INLINE scaling given_scaling(code_format format, const acc_layer_job *l) {
  return (scaling){vec_splat(1), vec_splat(1),
                   ints_splat(format == INT8 ? LOWEST_CODE + l->zero : 0)};
}

// x86 packs each 128 bits apart.
#if defined(X86) && LANES == 16
#define IN_ORDER(v, lanes) _mm512_permutexvar_epi32((integers)(lanes), v)
#elif defined(X86)
#define IN_ORDER(v, lanes) _mm256_permutevar8x32_epi32(v, (integers)(lanes))
#endif
#define BLOCKS (LANES / 4)
#define PACKED_ONCE \
  (LANE_NUMBERS / 2 % BLOCKS * 4 + LANE_NUMBERS / (LANES / 2) * 2 + LANE_NUMBERS % 2)
#define PACKED_TWICE (LANE_NUMBERS % BLOCKS * 4 + LANE_NUMBERS / BLOCKS)

#if defined(X86)
INLINE integers packed_pair(const float *from, float factor) {
  return X86(packs_epi32)((integers)vec_nearest(vec_load(from) * factor),
                          (integers)vec_nearest(vec_load(from + LANES) * factor));
}
#endif

// The codes of as many values as the processor packs at once. Returns how many those are.
INLINE int64_t round_in_bulk(const code_format format, const float *from, int64_t count,
                             float factor, int32_t zero, char *to) {
  int64_t at = 0;
#if defined(X86)
  const integers zeros = X86(set1_epi16)(zero);
  for (; format == INT8 && at + 4 * LANES <= count; at += 4 * LANES) {
    const integers first = X86(add_epi16)(packed_pair(from + at, factor), zeros);
    const integers second = X86(add_epi16)(packed_pair(from + at + 2 * LANES, factor), zeros);
    const integers codes = IN_ORDER(X86(packus_epi16)(first, second), PACKED_TWICE);
    memcpy(to + at, &codes, sizeof codes);  // packing saturates at just the highest code
  }
  for (; format == INT16 && at + 2 * LANES <= count; at += 2 * LANES) {
    const integers codes = IN_ORDER(packed_pair(from + at, factor), PACKED_ONCE);
    memcpy(to + 2 * at, &codes, sizeof codes);
  }
#endif
#if defined(ACC_BF16)
  for (; format == BF16 && at + 2 * LANES <= count; at += 2 * LANES) {
    const __m512bh codes = _mm512_cvtne2ps_pbh(vec_load(from + at + LANES), vec_load(from + at));
    memcpy(to + 2 * at, &codes, sizeof codes);
  }
#endif
  return at;
}

// If it `spills`, it writes a whole last vector, whose spare codes stand for 0.
INLINE void round_run(const code_format format, const float *from, int64_t count, float factor,
                      int32_t zero, char *to, const int spills) {
  for (int64_t at = round_in_bulk(format, from, count, factor, zero, to); at < count; at += LANES) {
    const vec x = vec_load_some(from + at, count - at);
    const int64_t lanes = spills ? LANES : count - at;
    if (format == BF16) {
      vec_store_bf16_some((uint16_t *)to + at, x, lanes);
    } else if (format == INT16) {
      vec_store_i16_some((int16_t *)to + at, vec_nearest(x * factor), lanes);
    } else {
      const vec limited = vec_at_most(x * factor, vec_splat(LOWEST_CODE + INT8_STEPS - zero));
      low_bytes_store(to + at, (vec_int)((vec_bits)vec_nearest(limited) + zero), lanes);
    }
  }
}

#define IN_ITS_FORMAT(function, ...)                \
  (format == INT8    ? function(INT8, __VA_ARGS__)  \
   : format == INT16 ? function(INT16, __VA_ARGS__) \
                     : function(BF16, __VA_ARGS__))

INLINE void round_rows(const code_format format, const acc_layer_job *l, const float *const *rows,
                       int64_t count, char *to, int64_t pitch, scalings found) {
  const int64_t channels = l->channels;
  for (int64_t first = 0; first < count; first += LANES) {
    const int64_t some = acc_min(count - first, LANES);
    scaling s = given_scaling(format, l);
    if (has_spans(format, l))
      s = scaling_for(format, span_of_each(format, rows + first, some, channels));
    float factors[LANES];
    vec_store(factors, s.factor), vec_store(found.scales + first, s.scale);
    if (format == INT8) vec_store_i32(found.zeros + first, s.zero);
    for (int64_t i = 0, row = first; i < some; i++, row++) {
      const int32_t zero = format == INT8 ? found.zeros[row] : 0;
      round_run(format, rows[row], channels, factors[i], zero, to + row * pitch, 1);
    }
  }
}

void acc_round_rows(code_format format, const acc_layer_job *l, const float *const *rows,
                    int64_t count, char *to, int64_t pitch, scalings found) {
  IN_ITS_FORMAT(round_rows, l, rows, count, to, pitch, found);
}

rounded_images acc_images_at(code_format format, const acc_layer_job *l, int threads,
                             char *memory) {
  const int64_t height = l->y.size + 2 * l->y.padding, width = l->x.size + 2 * l->x.padding;
  const int64_t line_bytes = whole_lines(width * l->channels * code_bytes(format) + STEP);
  const int64_t scales = l->batch * height * line_bytes,
                each = whole_lines(l->batch * sizeof(float));
  const int64_t spans = scales + 2 * each;
  rounded_images r = {height, line_bytes, memory};
  r.bytes = spans + whole_lines((l->batch + threads) * sizeof(span));
  if (memory) {
    r.scalings = (scalings){(float *)(memory + scales), (int32_t *)(memory + scales + each)};
    r.spans = memory + spans;
  }
  return r;
}

// Some pixels of one line, as runs of adjacent floats.
typedef struct {
  const float *first;
  int64_t count, length, stride;
} runs;

// `pixel` counts through the batch. The runs end where `end` or the line does.
static runs runs_at(const acc_layer_job *l, int64_t pixel, int64_t end) {
  const int64_t line = pixel / l->x.size, x = pixel % l->x.size, stride = l->input.strides[3];
  const int64_t count = acc_min(end - pixel, l->x.size - x);
  const float *first = acc_row(&l->input, line / l->y.size);
  first += line % l->y.size * l->input.strides[2] + x * stride;
  return stride == l->channels ? (runs){first, 1, count * l->channels}
                               : (runs){first, count, l->channels, stride};
}

static span span_of_pixels(const acc_layer_job *l, acc_range pixels) {
  span s[TOGETHER] = {empty_span(), empty_span(), empty_span(), empty_span()};
  while (pixels.begin < pixels.end) {
    runs r = runs_at(l, pixels.begin, pixels.end);
    for (int64_t run = 0; run < r.count; run++) {
      const float *from = r.first + run * r.stride;
      int64_t at = 0;
      for (; at + TOGETHER * LANES <= r.length; at += TOGETHER * LANES) {
        UNROLL for (int i = 0; i < TOGETHER; i++) s[i] =
            widened(INT8, s[i], vec_load(from + at + i * LANES));
      }
      for (; at < r.length; at += LANES)
        s[0] = widened(INT8, s[0], vec_load_some(from + at, r.length - at));
    }
    pixels.begin += r.count * r.length / l->channels;
  }
  return joined(joined(s[0], s[1]), joined(s[2], s[3]));
}

// Thread t has left the span of its part of image i at i + t, which no other pair shares.
static scaling scaling_of_image(const acc_team *team, const acc_layer_job *l, const span *spans,
                                int64_t image) {
  const int64_t area = l->y.size * l->x.size;
  span all = empty_span();
  for (int thread = 0; thread < team->count; thread++) {
    const acc_range its = acc_part((acc_range){0, l->batch * area}, team->count, thread);
    if (acc_max(its.begin, image * area) < acc_min(its.end, (image + 1) * area)) {
      all = joined(all, spans[image + thread]);
    }
  }
  for (int left = LANES; left > 1; left /= 2) all = folded(all, all);
  return scaling_for(INT8, all);
}

// Whoever has the pixel that is next to some padding fills it.
INLINE void round_pixels(const code_format format, const acc_layer_job *l, acc_range pixels,
                         float factor, int32_t zero, const rounded_images *to) {
  const int64_t pixel_bytes = l->channels * code_bytes(format), margin = l->x.padding * pixel_bytes;
  const int64_t rim = l->y.padding * to->line_bytes;
  while (pixels.begin < pixels.end) {
    const runs r = runs_at(l, pixels.begin, pixels.end);
    const int64_t x = pixels.begin % l->x.size, y = pixels.begin / l->x.size % l->y.size;
    const int64_t image = pixels.begin / l->x.size / l->y.size;
    char *const line = to->codes + (image * to->height + y) * to->line_bytes + rim;
    char *at = line + margin + x * pixel_bytes;
    if (x == 0) memset(y ? line : line - rim, zero, margin + (y ? 0 : rim));
    for (int64_t run = 0; run < r.count; run++, at += r.length * code_bytes(format)) {
      round_run(format, r.first + run * r.stride, r.length, factor, zero, at, 0);
    }
    pixels.begin += r.count * r.length / l->channels;
    if (pixels.begin % l->x.size) continue;
    memset(at, zero, line + to->line_bytes - at + (y == l->y.size - 1 ? rim : 0));
  }
}

static acc_range pixels_in(int64_t image, int64_t area, acc_range pixels) {
  return (acc_range){acc_max(pixels.begin, image * area), acc_min(pixels.end, (image + 1) * area)};
}

void acc_round_images(code_format format, const acc_team *team, const acc_layer_job *l,
                      const rounded_images *to) {
  const int64_t area = l->y.size * l->x.size;
  const acc_range mine = acc_share(team, l->batch * area);
  const acc_range images = {mine.begin / area, acc_length(mine) ? acc_ceildiv(mine.end, area) : 0};
  span *spans = to->spans;
  if (has_spans(format, l)) {
    for (int64_t image = images.begin; image < images.end; image++) {
      spans[image + team->index] = span_of_pixels(l, pixels_in(image, area, mine));
    }
    acc_wait(team);
  }
  for (int64_t image = images.begin; image < images.end; image++) {
    const scaling s =
        has_spans(format, l) ? scaling_of_image(team, l, spans, image) : given_scaling(format, l);
    if (mine.begin <= image * area) {
      to->scalings.scales[image] = s.scale[0], to->scalings.zeros[image] = s.zero[0];
    }
    IN_ITS_FORMAT(round_pixels, l, pixels_in(image, area, mine), s.factor[0], s.zero[0], to);
  }
  acc_wait(team);
}
