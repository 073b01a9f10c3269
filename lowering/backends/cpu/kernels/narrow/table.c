// The narrow formats: how each rounds activations, and a kernel for each.
#include <float.h>

#include "narrow.h"

#define MOST 127  // of an int8 code, either way

acc_span acc_span_of(const float *first, int64_t rows, int64_t stride, int64_t count) {
  vec low = {0}, high = {0};
  vec_bits is_nan = {0};  // x - x is NaN unless x is finite, and so is any OR with that
  for (int64_t row = 0; row < rows; row++) {
    for (int64_t at = 0; at < count; at += LANES) {
      const vec x = vec_load_some(first + row * stride + at, count - at);
      low = vec_at_most(low, x), high = vec_at_least(high, x), is_nan |= (vec_bits)(x - x);
    }
  }
  high += (vec)is_nan;
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    low = vec_at_most(low, vec_swap(low, 1 << round));
    high = vec_maximum(high, vec_swap(high, 1 << round));
  }
  return (acc_span){low[0], high[0]};
}

acc_scaling acc_scaling_for(acc_span span) {
  if (!__builtin_isfinite(span.high)) return (acc_scaling){__builtin_nanf(""), INT8_OFFSET};
  const float step = span.high / (2 * MOST) - span.low / (2 * MOST);
  const float scale = step > FLT_MIN ? step : FLT_MIN;
  return (acc_scaling){scale,
                       INT8_OFFSET - MOST - vec_nearest(vec_splat(span.low * (1 / scale)))[0]};
}

INLINE vec_int int8_codes(vec x, float factor, int32_t zero) {
  return vec_nearest(vec_at_most(x * factor, vec_splat(INT8_OFFSET + MOST - zero))) + zero;
}

static void to_int8(const float *from, int64_t count, acc_scaling scaling, word *to,
                    int64_t words) {
  uint8_t *bytes = (uint8_t *)to;
  const float factor = 1 / scaling.scale;
  if (factor != factor) count = 0;  // the scale alone makes every result NaN
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) {
    bytes_store(bytes + at, int8_codes(vec_load(from + at), factor, scaling.zero));
  }
  if (at < count) {
    const vec_int codes = int8_codes(vec_load_some(from + at, count - at), factor, scaling.zero);
    for (int lane = 0; at < count; lane++) bytes[at++] = codes[lane];
  }
  if (at < 4 * words) memset(bytes + at, scaling.zero, 4 * words - at);
}

INLINE half_a_lane bf16_codes(vec x) {
  const vec_bits bits = (vec_bits)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
  const vec kept = vec_where(vec_ne(x, x), vec_splat(__builtin_nanf("")), (vec)nearest);
  return __builtin_convertvector((vec_bits)kept >> 16, half_a_lane);
}

static void to_bf16(const float *from, int64_t count, acc_scaling unused, word *to, int64_t words) {
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) {
    const half_a_lane codes = bf16_codes(vec_load(from + at));
    memcpy(to + at / 2, &codes, sizeof codes);
  }
  if (at < count) {
    const half_a_lane codes = bf16_codes(vec_load_some(from + at, count - at));
    memcpy(to + at / 2, &codes, (count - at + 1) / 2 * sizeof(word));
    at = count + count % 2;
  }
  if (at < 2 * words) memset(to + at / 2, 0, (words - at / 2) * sizeof(word));
}

#define FORMAT(name, ...)                                                         \
  static const acc_format name = {__VA_ARGS__};                                   \
  static void run_##name(const acc_team *team, const void *job, float *scratch) { \
    acc_run_narrow(&name, team, job, scratch);                                    \
  }                                                                               \
  static int64_t scratch_for_##name(const void *job, int threads) {               \
    return acc_narrow_scratch(&name, job, threads);                               \
  }                                                                               \
  const acc_kernel acc_##name = {run_##name, scratch_for_##name}

FORMAT(bf16, .per_word = 2, .unit = 2, .bytes = 4, .narrow = to_bf16,
       .multiply = acc_multiply_bf16);
FORMAT(int8, .per_word = 4, .unit = 4, .bytes = 4, .is_scaled = 1, .narrow = to_int8,
       .multiply = acc_multiply_int8);
FORMAT(int4, .per_word = 4, .unit = GROUP, .bytes = GROUP / 2 + 2, .is_scaled = 1,
       .is_compressed = 1, .narrow = to_int8, .multiply = acc_multiply_int4);
