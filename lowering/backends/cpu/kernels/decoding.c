// Attention for few queries, whose cost is one read of the keys and values.
//
// Vectors run along the features. The *rows* of an item are the queries of all the heads that share
// its keys, and it takes one chunk of those keys. Each chunk has a softmax of its own, and these
// are joined at the end. Chunks depend on the number of keys alone, so no sum depends on the team.
#include "decoding.h"

#include "gemm.h"
#include "loops.h"
#include "storage.h"

#define LEAST_CHUNK 64  // keys
#define MOST_CHUNK 256  // whose values wait in the level 2 cache while their scores are found
#define CHUNKS 16       // for each head, if that keeps them between those lengths
#define BAND 4          // vectors of features whose sums are kept in registers

typedef struct {
  const acc_attention_job *job;
  int64_t group;  // the heads that share their keys and values
  int64_t rows, keys, chunk, chunks;
  int64_t width;    // of a partial result: its sums in whole vectors, then its top and its total
  float *scores;    // [row][key of the chunk]
  float *partials;  // [image][group][chunk][row][width]
} plan;

typedef struct {
  int64_t image, head;  // the first of its group
  acc_range keys;
  float *partials;
} item;

static plan plan_for(const acc_attention_job *job) {
  plan p = {job, job->key_heads == job->value_heads ? job->heads / job->key_heads : 1};
  p.rows = p.group * job->queries;
  p.keys = job->is_causal ? acc_min(job->keys, job->queries) : job->keys;
  p.chunk = acc_min(acc_round_up(p.keys / CHUNKS + 1, LEAST_CHUNK), MOST_CHUNK);
  p.chunks = acc_max(acc_ceildiv(p.keys, p.chunk), 1);
  p.width = acc_round_up(job->value_depth, LANES) + LANES;
  return p;
}

int64_t acc_decoding_scratch(const acc_attention_job *job, int threads) {
  const plan p = plan_for(job);
  return threads * p.rows * p.chunk + job->batch * job->heads * job->queries * p.chunks * p.width;
}

INLINE int64_t item_bytes(const int storage) { return storage == ACC_STORED_FP32 ? 4 : 2; }

INLINE vec load(const int storage, const char *from, int64_t at, int64_t count) {
  if (storage == ACC_STORED_BF16) return vec_load_bf16_some((const uint16_t *)from + at, count);
  if (storage == ACC_STORED_FP16) return vec_load_f16_some((const uint16_t *)from + at, count);
  return vec_load_some((const float *)from + at, count);
}

// The keys or the values of one head, from some position on.
typedef struct {
  const char *first;
  int64_t step, length;  // in bytes, from one position to the next and of each
} stream;

INLINE stream stream_of(const int storage, const acc_view *view, const item *it, int64_t sharing,
                        int64_t depth) {
  const int64_t *strides = view->strides, size = item_bytes(storage);
  const int64_t at =
      it->image * strides[0] + it->head / sharing * strides[1] + it->keys.begin * strides[2];
  return (stream){(const char *)view->data + at * size, strides[2] * size, depth * size};
}

// The values are fetched while the keys are read, and the next keys while the values are. Each row
// asks for its part, so that memory is busy all the time.
INLINE void fetch(stream s, int64_t position, int64_t rows, int64_t row) {
  const acc_range part = acc_part((acc_range){position, position + LANES}, rows, row);
  for (int64_t at = part.begin; at < part.end; at++) {
    for (int64_t byte = 0; byte < s.length; byte += 64) {
      __builtin_prefetch((const void *)((uintptr_t)s.first + at * s.step + byte), 0, 2);
    }
  }
}

#define EVEN_LANES(lane) (2 * lane)
#define ODD_LANES(lane) (2 * lane + 1)

// Lane i of the result is the sum of the lanes of vector i.
INLINE vec sums_of(vec v[LANES]) {
  UNROLL for (int count = LANES / 2; count; count /= 2) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      if (i >= count) continue;
      v[i] =
          SHUFFLE(v[2 * i], v[2 * i + 1], EVEN_LANES) + SHUFFLE(v[2 * i], v[2 * i + 1], ODD_LANES);
    }
  }
  return v[0];
}

// Of `count` keys. Lanes past those repeat the last.
INLINE vec scores_of(const int storage, const float *query, stream keys, int64_t count,
                     int64_t depth) {
  vec products[LANES] = {0};
  for (int64_t at = 0; at < depth; at += LANES) {
    const vec part = vec_load_some(query + at, depth - at);
    const char *key = keys.first;
    UNROLL for (int lane = 0; lane < LANES; lane++) {
      products[lane] = vec_fma(part, load(storage, key, at, depth - at), products[lane]);
      key += lane + 1 < count ? keys.step : 0;
    }
  }
  return sums_of(products);
}

static void apply_masks(const plan *p, const item *it, int64_t row, float *scores) {
  const acc_attention_job *job = p->job;
  const int64_t query = row % job->queries, count = acc_length(it->keys);
  const vec hidden = vec_splat(-INF);
  if (job->mask.data) {
    const int64_t stride = job->mask.strides[2];
    const float *mask = acc_matrix(&job->mask, it->image, it->head + row / job->queries) +
                        it->keys.begin * stride + query * job->mask.strides[3];
    for (int64_t key = 0; key < count; key += LANES) {
      vec bias = {0};
      if (stride == 1) {
        bias = vec_load_some(mask + key, count - key);
      } else {
        for (int i = 0; i < acc_min(LANES, count - key); i++) bias[i] = mask[(key + i) * stride];
      }
      const vec_mask hides = mask_splat(job->mask_hides) & vec_eq(bias, hidden);
      vec_store(scores + key, vec_where(hides, hidden, vec_load(scores + key) + bias));
    }
  }
  const int64_t seen = job->is_causal ? acc_min(count, query + 1 - it->keys.begin) : count;
  for (int64_t key = acc_max(seen, 0); key < acc_round_up(count, LANES); key++) scores[key] = -INF;
}

// Turn a row's scores into weights, and start its partial result.
static void exponentiate(const plan *p, float *scores, int64_t count, float *partial) {
  vec tops = vec_splat(-INF), totals = {0};
  for (int64_t key = 0; key < count; key += LANES)
    tops = vec_at_least(vec_load(scores + key), tops);
  const float top = vec_fold(vec_maximum, tops), shift = top == -INF ? 0 : top;
  for (int64_t key = 0; key < count; key += LANES) {
    const vec weights = vec_exp_or_zero(vec_load(scores + key) - shift);
    vec_store(scores + key, weights);
    totals += weights;
  }
  for (int64_t at = 0; at < p->width; at += LANES) vec_store(partial + at, (vec){0});
  partial[p->width - 2] = top, partial[p->width - 1] = vec_fold(vec_add, totals);
}

// Even and odd keys have sums of their own, so that twice as many are under way.
INLINE void add_band(const int storage, const int band, const float *weights, stream values,
                     int64_t count, int64_t at, int64_t lanes, float *sums) {
  vec even[BAND], odd[BAND];
  UNROLL for (int i = 0; i < band; i++) even[i] = vec_load(sums + at + i * LANES),
                                        odd[i] = (vec){0};
  const char *value = values.first;
  for (int64_t key = 0; key < count; key += 2, value += 2 * values.step) {
    UNROLL for (int i = 0; i < band; i++) {
      even[i] =
          vec_fma(vec_splat(weights[key]), load(storage, value, at + i * LANES, lanes), even[i]);
    }
    if (key + 1 == count) break;
    UNROLL for (int i = 0; i < band; i++) {
      const vec next = load(storage, value + values.step, at + i * LANES, lanes);
      odd[i] = vec_fma(vec_splat(weights[key + 1]), next, odd[i]);
    }
  }
  UNROLL for (int i = 0; i < band; i++) vec_store(sums + at + i * LANES, even[i] + odd[i]);
}

INLINE stream from(stream s, int64_t position) {
  return (stream){s.first + position * s.step, s.step, s.length};
}

INLINE void attend(const int storage, const plan *p, const item *it) {
  const acc_attention_job *job = p->job;
  const int64_t count = acc_length(it->keys), rows = p->rows, depth = job->value_depth;
  const stream keys = stream_of(storage, &job->key, it, job->heads / job->key_heads, job->depth);
  const stream values = stream_of(storage, &job->value, it, job->heads / job->value_heads, depth);

  for (int64_t key = 0; key < count; key += LANES) {
    for (int64_t head = 0, row = 0; head < p->group; head++) {
      const float *query = acc_matrix(&job->query, it->image, it->head + head);
      for (int64_t i = 0; i < job->queries; i++, row++, query += job->query.strides[2]) {
        fetch(values, key, rows, row);
        const vec scores =
            count - key >= LANES && job->depth % LANES == 0
                ? scores_of(storage, query, from(keys, key), LANES, job->depth & -LANES)
                : scores_of(storage, query, from(keys, key), count - key, job->depth);
        vec_store(p->scores + row * p->chunk + key, scores * job->scale);
      }
    }
  }
  for (int64_t row = 0; row < rows; row++) {
    apply_masks(p, it, row, p->scores + row * p->chunk);
    exponentiate(p, p->scores + row * p->chunk, count, it->partials + row * p->width);
  }
  for (int64_t key = 0; key < count; key += LANES) {
    const int64_t some = acc_min(LANES, count - key);
    for (int64_t row = 0; row < rows; row++) {
      const float *weights = p->scores + row * p->chunk + key;
      float *sums = it->partials + row * p->width;
      if (it->keys.end < p->keys) fetch(keys, count + key, rows, row);
      int64_t at = 0;
      for (; at + BAND * LANES <= depth; at += BAND * LANES) {
        add_band(storage, BAND, weights, from(values, key), some, at, LANES, sums);
      }
      for (; at < depth; at += LANES) {
        add_band(storage, 1, weights, from(values, key), some, at, depth - at, sums);
      }
    }
  }
}

// `unit` counts images, then groups.
static void join(const plan *p, int64_t unit, int64_t row) {
  const acc_attention_job *job = p->job;
  const int64_t step = p->rows * p->width, head = unit * p->group + row / job->queries;
  float *const first = p->partials + unit * p->chunks * step + row * p->width;
  float *const end = first + p->chunks * step, top = -INF, total = 0;
  for (const float *part = first; part < end; part += step) {
    if (part[p->width - 2] > top) top = part[p->width - 2];
  }
  for (float *part = first; part < end; part += step) {
    const float fading =
        vec_exp_or_zero(vec_splat(part[p->width - 2] - (top == -INF ? 0 : top)))[0];
    total += fading * part[p->width - 1];
    for (int64_t at = 0; at < job->value_depth; at += LANES) {
      const vec before = part == first ? (vec){0} : vec_load(first + at);
      vec_store(first + at, vec_fma(vec_splat(fading), vec_load(part + at), before));
    }
  }
  const float factor = total == 0 && !(job->empty_is_nan && p->keys) ? 0 : 1 / total;
  float *to = acc_matrix(&job->output, head / job->heads, row % job->queries) +
              head % job->heads * job->output.strides[2];
  for (int64_t at = 0; at < job->value_depth; at += LANES) {
    vec_store_some(to + at, vec_load(first + at) * factor, job->value_depth - at);
  }
}

void acc_decoding(const acc_team *team, const acc_attention_job *job, float *scratch) {
  plan p = plan_for(job);
  if (!p.rows) return;
  p.scores = scratch + team->index * p.rows * p.chunk;
  p.partials = scratch + team->count * p.rows * p.chunk;
  const int64_t groups = job->heads / p.group, units = job->batch * groups;
  const acc_range items = acc_share(team, units * p.chunks);
  for (int64_t at = items.begin; at < items.end; at++) {
    const int64_t unit = at / p.chunks, key = at % p.chunks * p.chunk;
    const item it = {unit / groups,
                     unit % groups * p.group,
                     {key, acc_min(key + p.chunk, p.keys)},
                     p.partials + at * p.rows * p.width};
    if (job->storage == ACC_STORED_FP32) attend(ACC_STORED_FP32, &p, &it);
    if (job->storage == ACC_STORED_BF16) attend(ACC_STORED_BF16, &p, &it);
    if (job->storage == ACC_STORED_FP16) attend(ACC_STORED_FP16, &p, &it);
  }
  acc_range rows = {items.begin * p.rows, items.end * p.rows};
  if (p.chunks > 1) {
    acc_wait(team);
    rows = acc_share(team, units * p.rows);
  }
  for (int64_t at = rows.begin; at < rows.end; at++) join(&p, at / p.rows, at % p.rows);
}
