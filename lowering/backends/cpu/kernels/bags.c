// Embedding bags. Rows of a large table come from main memory, so they are prefetched.
#include "kernels.h"
#include "storage.h"

#define AHEAD 8  // indices

// A row of codes ends with a scale and a shift: floats after bytes, and float16 after nibbles, of
// which the low one comes first.
enum { F32, BF16, F16, BYTES, NIBBLES };

#define HALF_OF(lane) lane / 2

INLINE int item_size(const int kind) { return kind == F32 ? 4 : kind < BYTES ? 2 : 1; }
INLINE int64_t place_of(const int kind, int64_t feature) {
  return kind == NIBBLES ? feature / 2 : feature * item_size(kind);
}

INLINE vec stored_at(const int kind, const void *from, int64_t count) {
  if (kind == F32) return vec_load_some(from, count);
  if (kind == BF16) return vec_load_bf16_some(from, count);
  if (kind == F16) return vec_load_f16_some(from, count);
  if (kind == BYTES) return ints_to_floats(vec_load_u8_some(from, count));
  const vec_int bytes = vec_load_u8_some(from, acc_min(count, LANES) / 2);
  return ints_to_floats(SHUFFLE(bytes, bytes, HALF_OF) >> (LANE_NUMBERS & 1) * 4 & 15);
}

INLINE void join_bag(const acc_bags_job *job, const int kind, acc_range bag, int64_t last,
                     float *out) {
  const int64_t *indices = job->indices.data, features = job->features;
  const int64_t stride = job->table.strides[0] * item_size(kind);
  const char *table = job->table.data;
  const float *factors = job->factors.data;
  int64_t count = 0;
  memset(out, 0, features * sizeof(float));
  for (int64_t at = bag.begin; at < bag.end; at++) {
    if (indices[at] == job->skipped) continue;
    const char *row = table + indices[at] * stride;
    const char *soon = table + indices[acc_min(at + AHEAD, last)] * stride;
    float grid[2] = {1, 0};
    if (kind == BYTES) memcpy(grid, row + features, sizeof grid);
    if (kind == NIBBLES) {
      const vec both = from_f16(packed16_load(row + features / 2, 2));
      grid[0] = both[0], grid[1] = both[1];
    }
    for (int64_t i = 0; i < features; i += LANES) {
      __builtin_prefetch(soon + place_of(kind, i));
      vec x = stored_at(kind, row + place_of(kind, i), features - i);
      if (kind >= BYTES) x = x * grid[0] + grid[1];
      const vec so_far = vec_load_some(out + i, features - i);
      const vec larger = count ? vec_where(vec_lt(so_far, x), x, so_far) : x;  // as torch, at NaN
      vec_store_some(out + i, job->is_max ? larger : so_far + x * (factors ? factors[at] : 1),
                     features - i);
    }
    count++;
  }
  for (int64_t i = 0; job->is_mean && count && i < features; i += LANES) {
    vec_store_some(out + i, vec_load_some(out + i, features - i) / (float)count, features - i);
  }
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_bags_job *job = data;
  const int64_t *bounds = job->bounds.data;
  const acc_range mine = acc_share(team, job->bags);
  for (int64_t bag = mine.begin; bag < mine.end; bag++) {
    const int64_t last = acc_max(bounds[bag + 1], bounds[job->bags]) - 1;
    const acc_range rows = {bounds[bag], bounds[bag + 1]};
    UNROLL for (int kind = F32; kind <= NIBBLES; kind++) {  // a copy of the loop for each
      if (kind == job->kind) join_bag(job, kind, rows, last, acc_row(&job->output, bag));
    }
  }
}

const acc_kernel acc_bags = {run};
