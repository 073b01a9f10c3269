// Embedding bags. Rows of a large table come from main memory, so they are prefetched.
#include "kernels.h"
#include "storage.h"

#define AHEAD 16  // indices
#define BLOCK 64  // features whose totals stay in registers

// A row of codes ends with a scale and a shift: floats after bytes, and float16 after nibbles, of
// which the low one comes first.
enum { F32, BF16, F16, BYTES, NIBBLES };

#define WORD_OF(lane) words[lane / 8]

INLINE int item_size(const int kind) { return kind == F32 ? 4 : kind < BYTES ? 2 : 1; }
INLINE int64_t place_of(const int kind, int64_t feature) {
  return kind == NIBBLES ? feature / 2 : feature * item_size(kind);
}

INLINE vec stored_at(const int kind, const void *from, int64_t count) {
  if (kind == F32) return vec_load_some(from, count);
  if (kind == BF16) return vec_load_bf16_some(from, count);
  if (kind == F16) return vec_load_f16_some(from, count);
  if (kind == BYTES) return ints_to_floats(vec_load_u8_some(from, count));
  uint32_t words[2] = {0};
  if (count >= LANES) {
    memcpy(words, from, LANES / 2);
  } else {
    copy_short(words, from, count / 2, LANES / 2);
  }
  const vec_bits spread = {EACH_LANE(WORD_OF)};
  return ints_to_floats((vec_int)(spread >> (vec_bits)(LANE_NUMBERS % 8 * 4) & 15));
}

#define EACH_VECTOR UNROLL for (int v = 0; v < BLOCK / LANES; v++) if (v * LANES < count)

// `count` features from `first` on.
INLINE void join_features(const acc_bags_job *job, const int kind, acc_range bag, int64_t last,
                          int64_t first, int64_t count, float *out) {
  const int64_t *indices = job->indices.data, features = job->features;
  const int64_t stride = job->table.strides[0] * item_size(kind);
  const char *table = job->table.data;
  const float *factors = job->factors.data;
  vec total[BLOCK / LANES] = {0};
  int64_t rows = 0;
  for (int64_t at = bag.begin; at < bag.end; at++) {
    if (indices[at] == job->skipped) continue;
    const char *row = table + indices[at] * stride;
    const char *soon = table + indices[acc_min(at + AHEAD, last)] * stride;
    UNROLL for (int i = 0; i < place_of(kind, BLOCK); i += 64) {
      __builtin_prefetch(soon + place_of(kind, first) + i);
    }
    float grid[2] = {1, 0};
    if (kind == BYTES) memcpy(grid, row + features, sizeof grid);
    if (kind == NIBBLES) {
      const vec both = from_f16(packed16_load(row + features / 2, 2));
      grid[0] = both[0], grid[1] = both[1];
    }
    vec x[BLOCK / LANES] = {0};
    EACH_VECTOR {
      x[v] = stored_at(kind, row + place_of(kind, first) + place_of(kind, v * LANES),
                       count - v * LANES);
      if (kind >= BYTES) x[v] = x[v] * grid[0] + grid[1];
    }
    if (job->is_max) {  // as torch, at NaN
      EACH_VECTOR { total[v] = rows ? vec_where(vec_lt(total[v], x[v]), x[v], total[v]) : x[v]; }
    } else {
      const float factor = factors ? factors[at] : 1;
      EACH_VECTOR total[v] += x[v] * factor;
    }
    rows++;
  }
  EACH_VECTOR {
    const vec joined = job->is_mean && rows ? total[v] / (float)rows : total[v];
    vec_store_some(out + first + v * LANES, joined, count - v * LANES);
  }
}

INLINE void join_bag(const acc_bags_job *job, const int kind, acc_range bag, int64_t last,
                     float *out) {
  int64_t first = 0;
  for (; first + BLOCK <= job->features; first += BLOCK) {
    join_features(job, kind, bag, last, first, BLOCK, out);
  }
  if (first < job->features) join_features(job, kind, bag, last, first, job->features - first, out);
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_bags_job *job = data;
  const int64_t *bounds = job->bounds.data;
  const acc_range mine = acc_share(team, job->bags);
  for (int64_t bag = mine.begin; bag < mine.end; bag++) {
    const int64_t last = acc_max(bounds[bag + 1], bounds[job->bags]) - 1;
    const acc_range rows = {bounds[bag], bounds[bag + 1]};
    float *out = acc_row(&job->output, bag);
    if (job->kind == F32) join_bag(job, F32, rows, last, out);  // a copy of the loop for each
    if (job->kind == BF16) join_bag(job, BF16, rows, last, out);
    if (job->kind == F16) join_bag(job, F16, rows, last, out);
    if (job->kind == BYTES) join_bag(job, BYTES, rows, last, out);
    if (job->kind == NIBBLES) join_bag(job, NIBBLES, rows, last, out);
  }
}

const acc_kernel acc_bags = {run};
