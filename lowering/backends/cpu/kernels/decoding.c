// Attention for few queries, whose cost is one read of the keys and values.
//
// Vectors run along the features. The *rows* of an item are the queries of all the heads that share
// its keys, and it takes one chunk of those keys. Each chunk has a softmax of its own, and these
// are joined at the end. So no sum depends on the team.
#include "decoding.h"

#include "gemm.h"
#include "loops.h"
#include "storage.h"

#define CHUNK 64  // keys. Four chunks of keys and of values wait in the level 2 cache
#define ROWS 3    // that share each load, in a tile of ROWS x BAND vectors
#define BAND 4

typedef struct {
  const acc_attention_job *job;
  int64_t group;  // the heads that share their keys and values
  int64_t rows, keys, chunks;
  int64_t width;    // of a partial result: its sums in whole vectors, then its top and its total
  float *scores;    // [row of the tile][key of the chunk]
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
  p.chunks = acc_max(acc_ceildiv(p.keys, CHUNK), 1);
  p.width = acc_round_up(job->value_depth, LANES) + LANES;
  return p;
}

int64_t acc_decoding_scratch(const acc_attention_job *job, int threads) {
  const plan p = plan_for(job);
  return threads * ROWS * CHUNK + job->batch * job->heads * job->queries * p.chunks * p.width;
}

INLINE int64_t item_bytes(const int storage) { return storage == ACC_STORED_FP32 ? 4 : 2; }

// Only fp32 may end in a part of a vector.
INLINE int is_ragged(const int storage, int64_t depth) {
  return storage == ACC_STORED_FP32 && depth % LANES;
}

INLINE vec load(const int storage, const char *from, int64_t at, int64_t count) {
  if (storage == ACC_STORED_BF16) return vec_load_bf16_some((const uint16_t *)from + at, LANES);
  if (storage == ACC_STORED_FP16) return vec_load_f16_some((const uint16_t *)from + at, LANES);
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

INLINE stream keys_of(const int storage, const acc_attention_job *job, const item *it) {
  return stream_of(storage, &job->key, it, job->heads / job->key_heads, job->depth);
}

INLINE stream values_of(const int storage, const acc_attention_job *job, const item *it) {
  return stream_of(storage, &job->value, it, job->heads / job->value_heads, job->value_depth);
}

INLINE stream from(stream s, int64_t position) {
  return (stream){s.first + position * s.step, s.step, s.length};
}

// A thread takes an item from each half of its share in turn, and fetches the next two a little at
// a time. Their keys and values are four long streams, which keep memory busy.
#define PARTS 4
typedef struct {
  stream parts[PARTS];
  float due, rate;  // positions of each: by now, and in a turn
  int64_t done;
} fetcher;

static void fetch(fetcher *f) {
  const int64_t length = acc_max(f->parts[0].length, f->parts[2].length);
  for (f->due += f->rate; f->done < f->due; f->done++) {
    for (int64_t byte = 0; byte < length; byte += 64) {
      UNROLL for (int i = 0; i < PARTS; i++) {
        const uintptr_t first = (uintptr_t)f->parts[i].first;
        __builtin_prefetch((const void *)(first + f->done * f->parts[i].step + byte), 0, 2);
      }
    }
  }
}

#define OWN(lane) ((lane & APART) ? LANES + lane : lane)
#define OTHER(lane) ((lane ^ APART) % LANES)

// Adds lanes that are `apart`: those of `a` where that bit of the lane is 0, and those of `b` where
// it is 1. Repeated with 1, 2, 4 and so on, it leaves the sum of vector i in lane i.
#define PAIRED(apart)                                             \
  INLINE vec paired_##apart(vec a, vec b) {                       \
    enum { APART = apart };                                       \
    const vec crossed = SHUFFLE(b, a, OWN);                       \
    return SHUFFLE(a, b, OWN) + SHUFFLE(crossed, crossed, OTHER); \
  }
PAIRED(1)
PAIRED(2)
PAIRED(4) PAIRED(8)

    INLINE vec sums_of_bands(const vec v[4]) {
  if (LANES == 4) return v[0];
  return LANES == 8 ? paired_4(v[0], v[1]) : paired_8(paired_4(v[0], v[1]), paired_4(v[2], v[3]));
}

INLINE void add_products(const int storage, const int rows, const float **queries,
                         const char *keys[BAND], int64_t at, int64_t lanes, vec sums[ROWS][BAND]) {
  vec query[ROWS];
  UNROLL for (int r = 0; r < rows; r++) query[r] = vec_load_some(queries[r] + at, lanes);
  UNROLL for (int i = 0; i < BAND; i++) {
    const vec part = load(storage, keys[i], at, lanes);
    UNROLL for (int r = 0; r < rows; r++) sums[r][i] = vec_fma(query[r], part, sums[r][i]);
  }
}

// Of LANES keys, of which those from `count` on repeat the last.
INLINE void find_scores(const int storage, const int rows, const plan *p, const float **queries,
                        stream keys, int64_t count, float *scores, fetcher *ahead) {
  const int64_t depth = p->job->depth;
  vec bands[ROWS][4];
  for (int band = 0; band < LANES / BAND; band++) {
    fetch(ahead);
    const char *key[BAND];
    UNROLL for (int i = 0; i < BAND; i++) {
      key[i] = keys.first + acc_min(band * BAND + i, count - 1) * keys.step;
    }
    vec sums[ROWS][BAND] = {0};
    int64_t at = 0;
    for (; at + LANES <= depth; at += LANES)
      add_products(storage, rows, queries, key, at, LANES, sums);
    if (is_ragged(storage, depth)) add_products(storage, rows, queries, key, at, depth - at, sums);
    UNROLL for (int r = 0; r < rows; r++) {
      bands[r][band] = paired_2(paired_1(sums[r][0], sums[r][1]), paired_1(sums[r][2], sums[r][3]));
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    vec_store(scores + r * CHUNK, sums_of_bands(bands[r]) * p->job->scale);
  }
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

// Turn a row's scores into weights, and note their top and their total.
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
  partial[p->width - 2] = top, partial[p->width - 1] = vec_fold(vec_add, totals);
}

INLINE void add_values(const int storage, const int rows, const int band, const plan *p,
                       const float *weights, stream values, int64_t count, int64_t at,
                       int64_t lanes, float *partials, fetcher *ahead) {
  vec sums[ROWS][BAND] = {0};
  for (int64_t key = 0; key < count; key++) {
    if (key % LANES == 0) fetch(ahead);
    vec weight[ROWS];
    UNROLL for (int r = 0; r < rows; r++) weight[r] = vec_splat(weights[r * CHUNK + key]);
    UNROLL for (int i = 0; i < band; i++) {
      const vec value = load(storage, from(values, key).first, at + i * LANES, lanes);
      UNROLL for (int r = 0; r < rows; r++) sums[r][i] = vec_fma(weight[r], value, sums[r][i]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int i = 0; i < band; i++) {
      vec_store(partials + r * p->width + at + i * LANES, sums[r][i]);
    }
  }
}

INLINE void attend(const int storage, const int rows, const plan *p, const item *it, int64_t first,
                   fetcher *ahead) {
  const acc_attention_job *job = p->job;
  const int64_t count = acc_length(it->keys);
  const stream keys = keys_of(storage, job, it), values = values_of(storage, job, it);
  float *scores = p->scores, *partials = it->partials + first * p->width;
  const float *queries[ROWS];
  UNROLL for (int r = 0; r < rows; r++) {
    queries[r] = acc_matrix(&job->query, it->image, it->head + (first + r) / job->queries) +
                 (first + r) % job->queries * job->query.strides[2];
  }
  for (int64_t key = 0; key < count; key += LANES) {
    find_scores(storage, rows, p, queries, from(keys, key), count - key, scores + key, ahead);
  }
  for (int r = 0; r < rows; r++) {
    apply_masks(p, it, first + r, scores + r * CHUNK);
    exponentiate(p, scores + r * CHUNK, count, partials + r * p->width);
  }
  int64_t at = 0;
  for (; at + BAND * LANES <= job->value_depth; at += BAND * LANES) {
    add_values(storage, rows, BAND, p, scores, values, count, at, LANES, partials, ahead);
  }
  for (; at < job->value_depth; at += LANES) {
    add_values(storage, rows, 1, p, scores, values, count, at, job->value_depth - at, partials,
               ahead);
  }
}

static item item_at(const plan *p, int64_t at) {
  const int64_t groups = p->job->heads / p->group, unit = at / p->chunks;
  const int64_t key = at % p->chunks * CHUNK;
  return (item){unit / groups,
                unit % groups * p->group,
                {key, acc_min(key + CHUNK, p->keys)},
                p->partials + at * p->rows * p->width};
}

static fetcher fetcher_for(const plan *p, const item pair[2], int64_t turns) {
  fetcher f = {.rate = (float)acc_min(CHUNK, p->keys) / turns};
  for (int i = 0; i < 2; i++) {
    f.parts[2 * i] = keys_of(p->job->storage, p->job, &pair[i]);
    f.parts[2 * i + 1] = values_of(p->job->storage, p->job, &pair[i]);
  }
  return f;
}

#define ATTEND(storage, rows)                                                                    \
  static void attend_##storage##rows(const plan *p, const item *it, int64_t first, fetcher *f) { \
    attend(ACC_STORED_##storage, rows, p, it, first, f);                                         \
  }
#define ATTEND_ANY(storage) ATTEND(storage, 1) ATTEND(storage, 2) ATTEND(storage, 3)
ATTEND_ANY(FP32)
ATTEND_ANY(BF16) ATTEND_ANY(FP16)

#define BY_ROWS(storage) \
  [ACC_STORED_##storage] = {attend_##storage##1, attend_##storage##2, attend_##storage##3}
    static void (*const ATTENDS[][ROWS])(const plan *, const item *, int64_t, fetcher *) = {
        BY_ROWS(FP32), BY_ROWS(BF16), BY_ROWS(FP16)};

static void attend_all(const plan *p, acc_range items) {
  const int64_t half = acc_ceildiv(acc_length(items), 2), tiles = acc_ceildiv(p->rows, ROWS);
  const int64_t in_a_vector = LANES / BAND + acc_ceildiv(p->job->value_depth, BAND * LANES);
  const int64_t turns = 2 * tiles * CHUNK / LANES * in_a_vector;
  for (int64_t at = items.begin - 1; at < items.begin + half && half; at++) {
    const item next[2] = {item_at(p, at + 1), item_at(p, acc_min(at + 1 + half, items.end - 1))};
    fetcher ahead = fetcher_for(p, next, at < items.begin ? 1 : turns);
    if (at + 1 == items.begin + half) ahead.rate = 0;
    if (at < items.begin) fetch(&ahead);
    for (int64_t own = at; own >= items.begin && own < items.end; own += half) {
      const item it = item_at(p, own);
      for (int64_t tile = 0; tile < tiles; tile++) {
        const acc_range rows = acc_part((acc_range){0, p->rows}, tiles, tile);
        ATTENDS[p->job->storage][acc_length(rows) - 1](p, &it, rows.begin, &ahead);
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
  p.scores = scratch + team->index * ROWS * CHUNK;
  p.partials = scratch + team->count * ROWS * CHUNK;
  const int64_t units = job->batch * job->heads / p.group;
  const acc_range items = acc_share(team, units * p.chunks);
  attend_all(&p, items);
  acc_range rows = {items.begin * p.rows, items.end * p.rows};
  if (p.chunks > 1) {
    acc_wait(team);
    rows = acc_share(team, units * p.rows);
  }
  for (int64_t at = rows.begin; at < rows.end; at++) join(&p, at / p.rows, at % p.rows);
}
