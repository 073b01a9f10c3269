// Attention with a running softmax, over one panel of queries and one block of keys at a time.
//
// Scores are kept transposed, a query to a lane. So only the queries need packing, and the softmax
// never works across lanes.
#include "decoding.h"
#include "gemm.h"
#include "vecmath.h"

#define BLOCK_KEYS 128
#define CHAINS 4  // of instructions that do not wait for each other

typedef struct {
  const acc_attention_job *job;
  int64_t image, head;
  acc_range queries;
  float *packed;  // [feature][query]
  float *scores;  // [key][query]
  float *sums;    // [query][feature]: of the values, each weighed by exp(score - top)
  float *copy;    // a block's values or its mask, if they cannot be read in place
  float top[MAX_PANEL], total[MAX_PANEL], fading[MAX_PANEL];
} panel;

static int64_t padded_depth(const acc_attention_job *job) {
  return acc_round_up(job->value_depth, LANES);
}

static int64_t scratch_for(const void *data, int threads) {
  const acc_attention_job *job = data;
  if (acc_is_decoding(job)) return acc_decoding_scratch(job, threads);
  const int64_t rows = job->depth + 2 * BLOCK_KEYS + padded_depth(job);
  return threads * acc_round_up(rows * MAX_PANEL, LINE);
}

static void score(const panel *p, acc_range keys) {
  const acc_attention_job *job = p->job;
  const int64_t stride = job->key.strides[2], head = p->head / (job->heads / job->key_heads);
  const float *table[BLOCK_KEYS],
      *first = acc_matrix(&job->key, p->image, head) + keys.begin * stride;
  acc_point_at_rows(table, first, stride, acc_length(keys));
  acc_multiply(&(acc_product){
      .a = table,
      .a_step = 1,
      .rows = acc_length(keys),
      .taps = 1,
      .depth = job->depth,
      .b = p->packed,
      .b_stride = MAX_PANEL,
      .c = p->scores,
      .c_stride = MAX_PANEL,
      .columns = acc_round_up(acc_length(p->queries), LANES),
  });
}

// For the vector of queries that starts at `lane` of the panel.
static void add_mask(const panel *p, acc_range keys, int64_t lane) {
  const acc_attention_job *job = p->job;
  const int64_t query = p->queries.begin + lane, *strides = job->mask.strides;
  const int64_t count = acc_min(p->queries.end - query, LANES), varies = strides[3];
  const float *mask =
      acc_matrix(&job->mask, p->image, p->head) + keys.begin * strides[2] + query * strides[3];
  int64_t stride = strides[2];
  if (varies && strides[3] != 1) {
    acc_pack(mask, strides[2], strides[3], acc_length(keys), count, 1, p->copy, LANES);
    mask = p->copy, stride = LANES;
  }
  const vec hidden = vec_splat(-INF);
  const int hides = job->mask_hides;
  float *scores = p->scores + lane;
  for (int64_t left = acc_length(keys); left; left--, mask += stride, scores += MAX_PANEL) {
    const vec bias = varies ? vec_load_some(mask, count) : vec_splat(*mask);
    const vec sum = vec_load(scores) + bias;
    vec_store(scores, hides ? vec_where(vec_eq(bias, hidden), hidden, sum) : sum);
  }
}

static void hide_later_keys(const panel *p, acc_range keys, int64_t lane) {
  const int64_t query = p->queries.begin + lane;
  for (int64_t key = acc_max(keys.begin, query + 1); key < keys.end; key++) {
    float *row = p->scores + (key - keys.begin) * MAX_PANEL + lane;
    vec_store(row, vec_where(mask_first(key - query), vec_splat(-INF), vec_load(row)));
  }
}

// Turn scores into weights, and note by how much the earlier ones fade.
static void exponentiate(panel *p, int64_t keys, int64_t lane) {
  float *const scores = p->scores + lane, *const end = scores + keys * MAX_PANEL;
  for (int64_t key = keys; key % CHAINS; key++)
    vec_store(scores + key * MAX_PANEL, vec_splat(-INF));
  const vec before = vec_load(p->top + lane);
  vec top = before;
  for (float *at = scores; at < end; at += CHAINS * MAX_PANEL) {
    vec most = vec_splat(-INF);
    UNROLL for (int i = 0; i < CHAINS; i++) most = vec_at_least(most, vec_load(at + i * MAX_PANEL));
    top = vec_at_least(top, most);
  }
  const vec shift = vec_where(vec_eq(top, vec_splat(-INF)), (vec){0}, top);
  const vec fading = vec_exp_or_zero(before - shift);
  vec total = vec_load(p->total + lane) * fading;
  for (float *at = scores; at < end; at += CHAINS * MAX_PANEL) {
    vec weights[CHAINS];
    UNROLL for (int i = 0; i < CHAINS; i++) weights[i] = vec_load(at + i * MAX_PANEL) - shift;
    UNROLL for (int i = 0; i < CHAINS; i++) weights[i] = vec_exp_or_zero(weights[i]);
    UNROLL for (int i = 0; i < CHAINS; i++) vec_store(at + i * MAX_PANEL, weights[i]);
    total += (weights[0] + weights[1]) + (weights[2] + weights[3]);
  }
  vec_store(p->top + lane, top);
  vec_store(p->total + lane, total);
  vec_store(p->fading + lane, fading);
}

static void scale_row(const float *from, float factor, int64_t count, float *to) {
  for (int64_t i = 0; i < count; i += LANES) {
    vec_store_some(to + i, vec_load_some(from + i, count - i) * factor, count - i);
  }
}

static void add_values(const panel *p, acc_range keys) {
  const acc_attention_job *job = p->job;
  const int64_t queries = acc_length(p->queries), width = padded_depth(job);
  const int64_t stride = job->value.strides[2], head = p->head / (job->heads / job->value_heads);
  for (int64_t query = 0; keys.begin && query < queries; query++) {
    scale_row(p->sums + query * width, p->fading[query], width, p->sums + query * width);
  }
  const float *table[MAX_PANEL];
  acc_point_at_rows(table, p->scores, 1, queries);
  for (int64_t column = 0; column < width; column += MAX_PANEL) {
    const int64_t columns = acc_min(MAX_PANEL, job->value_depth - column);
    const int is_packed = columns % LANES || stride == 0;
    const float *values = acc_matrix(&job->value, p->image, head) + keys.begin * stride + column;
    if (is_packed) acc_pack(values, stride, 1, acc_length(keys), columns, 1, p->copy, MAX_PANEL);
    acc_multiply(&(acc_product){
        .a = table,
        .a_step = MAX_PANEL,
        .rows = queries,
        .taps = 1,
        .depth = acc_length(keys),
        .b = is_packed ? p->copy : values,
        .b_stride = is_packed ? MAX_PANEL : stride,
        .c = p->sums + column,
        .c_stride = width,
        .columns = acc_round_up(columns, LANES),
        .addend = keys.begin ? p->sums + column : NULL,
        .addend_stride = width,
    });
  }
}

static void attend(panel *p) {
  const acc_attention_job *job = p->job;
  const int64_t queries = acc_length(p->queries), stride = job->query.strides[2];
  const float *first = acc_matrix(&job->query, p->image, p->head) + p->queries.begin * stride;
  acc_pack(first, 1, stride, job->depth, queries, job->scale, p->packed, MAX_PANEL);
  for (int i = 0; i < MAX_PANEL; i++) p->top[i] = -INF, p->total[i] = 0;

  const acc_range seen = {0, job->is_causal ? acc_min(job->keys, p->queries.end) : job->keys};
  const int64_t blocks = acc_ceildiv(seen.end, BLOCK_KEYS);
  for (int64_t block = 0; block < blocks; block++) {
    const acc_range keys = acc_part(seen, blocks, block);
    score(p, keys);
    for (int64_t lane = 0; lane < queries; lane += LANES) {
      if (job->mask.data) add_mask(p, keys, lane);
      if (job->is_causal) hide_later_keys(p, keys, lane);
      exponentiate(p, acc_length(keys), lane);
    }
    add_values(p, keys);
  }

  if (!blocks) memset(p->sums, 0, queries * padded_depth(job) * sizeof(float));
  for (int64_t i = 0; i < queries; i++) {
    const float factor = p->total[i] == 0 && !(job->empty_is_nan && blocks) ? 0 : 1 / p->total[i];
    float *to =
        acc_matrix(&job->output, p->image, p->queries.begin + i) + p->head * job->output.strides[2];
    scale_row(p->sums + i * padded_depth(job), factor, job->value_depth, to);
  }
}

// Of each head. They are narrower than they might be, if threads would otherwise have none.
static int64_t panels_for(const acc_attention_job *job, int threads) {
  const int64_t heads = job->batch * job->heads, vectors = acc_ceildiv(job->queries, LANES);
  int64_t best = 0, least = INT64_MAX;
  for (int64_t width = TILE_VECTORS; width; width--) {
    const int64_t panels = acc_ceildiv(vectors, width);
    // A product takes about as long to read the keys and values as half a vector takes to use them.
    const int64_t cost = acc_ceildiv(heads * panels, threads) * (2 * width + 1);
    if (cost < least) least = cost, best = panels;
  }
  return best;
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_attention_job *job = data;
  if (acc_is_decoding(job)) return acc_decoding(team, job, scratch);
  panel p = {job, .packed = scratch + scratch_for(job, team->index)};
  p.scores = p.packed + job->depth * MAX_PANEL;
  p.copy = p.scores + BLOCK_KEYS * MAX_PANEL;
  p.sums = p.copy + BLOCK_KEYS * MAX_PANEL;
  const acc_range vectors = {0, acc_ceildiv(job->queries, LANES)};
  const int64_t panels = panels_for(job, team->count);
  const float work =
      (float)job->batch * job->heads * job->queries * job->keys * (job->depth + job->value_depth);
  acc_queue queue = acc_queue_of(team, job->batch * job->heads * panels, work);
  for (int64_t item; (item = acc_take(&queue)) >= 0;) {
    // From both ends in turn, since later queries may see more keys.
    const int64_t turn = item % panels;
    const acc_range part = acc_part(vectors, panels, turn % 2 ? turn / 2 : panels - 1 - turn / 2);
    p.image = item / panels / job->heads, p.head = item / panels % job->heads;
    p.queries = (acc_range){part.begin * LANES, acc_min(part.end * LANES, job->queries)};
    attend(&p);
  }
}

const acc_kernel acc_attention = {run, scratch_for};
