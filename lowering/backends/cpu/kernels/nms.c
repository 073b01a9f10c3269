// Non-maximum suppression. Each box meets those kept so far, a vector of them at a time, until one
// suppresses it. That is serial, so one thread does it.
#include "kernels.h"
#include "vec.h"

enum { LEFT, TOP, RIGHT, BOTTOM, AREA, FIELDS };

typedef struct {
  vec field[FIELDS];
} boxes;

static int64_t scratch_for(const void *data, int threads) {
  const acc_nms_job *job = data;
  return acc_ceildiv(job->count, LANES) * FIELDS * LANES;
}

INLINE vec common_length(const boxes *a, const boxes *b, int start, int end) {
  const vec length =
      vec_at_most(a->field[end], b->field[end]) - vec_at_least(a->field[start], b->field[start]);
  return vec_at_least(length, vec_splat(0));
}

// A NaN among the corners is also in the area, so its box neither suppresses nor is suppressed.
INLINE int overlaps(const boxes *a, const boxes *b, float threshold) {
  vec common = common_length(a, b, LEFT, RIGHT) * common_length(a, b, TOP, BOTTOM);
  KEEP_IN_A_REGISTER(common);  // rounded, as in eager, and not fused into the difference
  const vec share = common / (a->field[AREA] + b->field[AREA] - common);
  return mask_bits(vec_lt(vec_splat(threshold), share)) != 0;
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_nms_job *job = data;
  if (team->index) return;
  boxes *kept = (boxes *)scratch;
  int64_t count = 0;
  for (int64_t number = 0; number < job->count; number++) {
    boxes box;
    UNROLL for (int f = 0; f < FIELDS; f++) box.field[f] =
        vec_splat(acc_row(&job->boxes, f)[number]);
    int is_kept = 1;
    for (int64_t at = 0; is_kept && at * LANES < count; at++) {
      is_kept = !overlaps(&kept[at], &box, job->threshold);
    }
    ((uint8_t *)job->output.data)[number] = is_kept;
    if (!is_kept) continue;
    if (count % LANES == 0) kept[count / LANES] = box;  // a copy in the spare lanes does no harm
    UNROLL for (int f = 0; f < FIELDS; f++) {
      kept[count / LANES].field[f][count % LANES] = box.field[f][0];
    }
    count++;
  }
}

const acc_kernel acc_nms = {run, scratch_for};
