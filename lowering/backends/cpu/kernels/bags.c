// Embedding bags. Rows of a large table come from main memory, so they are prefetched.
#include "gemm.h"

#define AHEAD 8  // indices

static void join_bag(const acc_bags_job *job, acc_range bag, int64_t last, float *out) {
  const int64_t *indices = job->indices.data, features = job->features;
  const float *factors = job->factors.data;
  int64_t count = 0;
  memset(out, 0, features * sizeof(float));
  for (int64_t at = bag.begin; at < bag.end; at++) {
    if (indices[at] == job->skipped) continue;
    const float *row = acc_row(&job->table, indices[at]);
    const float *soon = acc_row(&job->table, indices[acc_min(at + AHEAD, last)]);
    for (int64_t i = 0; i < features; i += LANES) {
      __builtin_prefetch(soon + i);
      const vec x = vec_load_some(row + i, features - i),
                so_far = vec_load_some(out + i, features - i);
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
    join_bag(job, (acc_range){bounds[bag], bounds[bag + 1]}, last, acc_row(&job->output, bag));
  }
}

const acc_kernel acc_bags = {run};
