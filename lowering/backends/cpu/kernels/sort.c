// Sorting, and selecting the first few.
//
// PyTorch does not promise an order for ties, but has one: that of an introsort on the median of
// three, of the same for a selection, and of a heap if few are wanted. These make the same moves,
// so that a tie falls as it does in eager, but find them without branching on the data.
#include "integers.h"
#include "kernels.h"

#define SHORT_RUN 16   // is sorted by insertion
#define FEW 64         // the bits of a word
#define HEAP_SHARE 64  // a heap selects one in this many, or fewer

// The key is the high half, and the element's place is the low one.
typedef __int128 item;

typedef struct {
  item slack;             // the bits that no comparison sees: the place, unless the sort is stable
  int64_t *lows, *highs;  // room for a place of each item
} sorter;

INLINE int is_before(const sorter *s, item a, item b) { return (a | s->slack) < b; }

INLINE void swap(item *a, item *b) {
  const item first = *a;
  *a = *b, *b = first;
}

INLINE item item_at(const acc_sort_job *job, const void *row, int64_t place) {
  int64_t key;
  if (job->has_floats) {
    int32_t bits;
    memcpy(&bits, (const float *)row + place, sizeof bits);
    const int64_t size = bits & INT32_MAX, sign = bits >> 31;
    key = size > 0x7f800000 ? INT32_MAX : (size ^ sign) - sign;
  } else {
    key = ((const int64_t *)row)[place];
  }
  return (item)((unsigned __int128)(job->is_descending ? ~key : key) << 64 | (uint64_t)place);
}

// The top of a heap is its last item in order. The hole sinks to a leaf, and the new one rises.
static void fill_hole(const sorter *s, item *heap, int64_t count, int64_t hole, item new) {
  const int64_t top = hole;
  for (int64_t child; (child = 2 * hole + 1) < count; hole = child) {
    child += child + 1 < count && !is_before(s, heap[child + 1], heap[child]);
    heap[hole] = heap[child];
  }
  for (; hole > top && is_before(s, heap[(hole - 1) / 2], new); hole = (hole - 1) / 2) {
    heap[hole] = heap[(hole - 1) / 2];
  }
  heap[hole] = new;
}

static void make_heap(const sorter *s, item *heap, int64_t count) {
  for (int64_t at = count / 2 - 1; at >= 0; at--) fill_hole(s, heap, count, at, heap[at]);
}

// Put `other` in the heap, and the top in its place.
static void trade_top(const sorter *s, item *heap, int64_t count, item *other) {
  const item new = *other;
  *other = heap[0];
  fill_hole(s, heap, count, 0, new);
}

static void sort_heap(const sorter *s, item *heap, int64_t count) {
  while (--count > 0) trade_top(s, heap, count, heap + count);
}

// A short run. Each item goes to its rank, which keeps ties in order as insertion does.
static void sort_run(const sorter *s, item *items, int64_t count) {
  item given[SHORT_RUN];
  int64_t ranks[SHORT_RUN];
  for (int64_t i = 0; i < count; i++) {
    const item own = given[i] = items[i], upper = own | s->slack;
    int64_t rank = i;
    for (int64_t earlier = 0; earlier < i; earlier++) {
      const int passes = upper < given[earlier];
      ranks[earlier] += passes, rank -= passes;
    }
    ranks[i] = rank;
  }
  for (int64_t i = 0; i < count; i++) items[ranks[i]] = given[i];
}

// Hoare's partition, which returns the length of the first part. Its two scans would stop at the
// places that are listed here.
static int64_t partition(const sorter *s, item *items, int64_t count) {
  item *a = items + 1, *b = items + count / 2, *c = items + count - 1;
  if (is_before(s, *a, *b)) {
    swap(items, is_before(s, *b, *c) ? b : is_before(s, *a, *c) ? c : a);
  } else {
    swap(items, is_before(s, *a, *c) ? a : is_before(s, *b, *c) ? c : b);
  }
  const item lower = items[0] & ~s->slack, upper = items[0] | s->slack;
  int64_t *low = s->lows, *high = s->highs;
  for (int64_t i = 1; i < count; i++) {
    const item each = items[i];
    *low = *high = i;
    high += each >= lower, low += each <= upper;
  }
  *high = count;
  int64_t cut = count;
  for (high = s->highs; low > s->lows && *high < low[-1]; high++) {
    swap(items + *high, items + (cut = *--low));
  }
  return acc_min(*high, cut);
}

// Partitions after which a run is taken to be an unlucky one, and goes to a heap.
static int patience(int64_t count) { return 2 * (63 - __builtin_clzll(count | 1)); }

static void sort(const sorter *s, item *items, int64_t count, int tries) {
  while (count > SHORT_RUN) {
    if (!tries--) return make_heap(s, items, count), sort_heap(s, items, count);
    const int64_t cut = partition(s, items, count);
    sort(s, items + cut, count - cut, tries);
    count = cut;
  }
  sort_run(s, items, count);
}

// Put the item of that rank in its place, with all that come before it on its left.
static void settle(const sorter *s, item *items, int64_t count, int64_t rank) {
  for (int tries = patience(count); count > 3;) {
    if (!tries--) {
      make_heap(s, items, rank + 1);
      for (int64_t i = rank + 1; i < count; i++) {
        if (is_before(s, items[i], items[0])) trade_top(s, items, rank + 1, items + i);
      }
      return swap(items, items + rank);
    }
    const int64_t cut = partition(s, items, count);
    if (cut <= rank) {
      items += cut, count -= cut, rank -= cut;
    } else {
      count = cut;
    }
  }
  sort_run(s, items, count);
}

// The first place from `at` on that may come before the one at `bar`, or the row's length.
static int64_t next_contender(const acc_sort_job *job, const float *row, int64_t at, int64_t bar) {
  const float sign = job->is_descending ? -1 : 1;
  const vec limit = vec_splat(row[bar] * sign);
  for (; at + LANES <= job->length; at += LANES) {
    const uint32_t losers = mask_bits(vec_le(limit, vec_load(row + at) * sign));
    if (losers != (1u << LANES) - 1) return at + __builtin_ctz(~losers);
  }
  return at;
}

static void select_by_heap(const sorter *s, const acc_sort_job *job, const void *row, item *heap) {
  for (int64_t at = 0; at < job->k; at++) heap[at] = item_at(job, row, at);
  make_heap(s, heap, job->k);
  for (int64_t at = job->k; at < job->length; at++) {
    if (job->has_floats && (at = next_contender(job, row, at, heap[0])) == job->length) break;
    const item contender = item_at(job, row, at);
    if (is_before(s, contender, heap[0])) fill_hole(s, heap, job->k, 0, contender);
  }
  sort_heap(s, heap, job->k);
}

// Few floats go straight to their ranks, which vectors count. That fails if two that are wanted
// have one rank, as ties do, and NaN and the first number.
static int place_by_rank(const acc_sort_job *job, const float *row, int64_t *output) {
  const float sign = job->is_descending ? -1 : 1;
  int32_t ranks[FEW];
  for (int64_t at = 0; at < job->length; at += LANES) {
    const vec own = vec_load_some(row + at, job->length - at) * sign;
    vec_int rank = {0};
    for (int64_t other = 0; other < job->length; other++) {
      rank += mask_to_ints(vec_lt(vec_splat(row[other] * sign), own));
    }
    memcpy(ranks + at, &rank, sizeof rank);
  }
  int64_t places[FEW];
  uint64_t taken = 0, shared = 0;
  for (int64_t at = 0; at < job->length; at++) {
    places[ranks[at]] = at;
    shared |= taken & 1ull << ranks[at];
    taken |= 1ull << ranks[at];
  }
  if (shared << (FEW - job->k)) return 0;
  for (int64_t at = 0; at < job->k; at++) output[at] = places[at];
  return 1;
}

static int uses_a_heap(const acc_sort_job *job) { return job->k * HEAP_SHARE <= job->length; }

// In items, each with room for its two places, for a thread.
static int64_t room_for(const acc_sort_job *job) {
  return acc_round_up(uses_a_heap(job) ? job->k : job->length, 2);
}

static int64_t scratch_for(const void *data, int threads) {
  const acc_sort_job *job = data;
  return acc_min(threads, job->rows) * room_for(job) * 2 * sizeof(item) / sizeof(float);
}

static void order_rows(const acc_team *team, const acc_sort_job *job, float *scratch, int selects) {
  const int64_t workers = acc_min(team->count, job->rows), room = room_for(job);
  if (team->index >= workers || !job->k) return;
  item *items = (item *)scratch + team->index * room * 2;
  int64_t *places = (int64_t *)(items + room);
  const int is_stable = !selects && job->length >= job->stable_from;
  const sorter s = {is_stable ? 0 : UINT64_MAX, places, places + room};
  const int64_t stride = job->input.strides[0] * (job->has_floats ? 4 : 8);
  const int are_few = job->has_floats && job->is_sorted && job->length <= FEW;
  const acc_range mine = acc_part((acc_range){0, job->rows}, workers, team->index);
  for (int64_t number = mine.begin; number < mine.end; number++) {
    const char *row = (const char *)job->input.data + number * stride;
    int64_t *output = (int64_t *)job->output.data + number * job->output.strides[0];
    if (are_few && place_by_rank(job, (const float *)row, output)) continue;
    if (uses_a_heap(job)) {
      select_by_heap(&s, job, row, items);
    } else {
      for (int64_t at = 0; at < job->length; at++) items[at] = item_at(job, row, at);
      if (selects) settle(&s, items, job->length, job->k - 1);
      if (job->is_sorted) sort(&s, items, job->k - selects, patience(job->k - selects));
    }
    for (int64_t at = 0; at < job->k; at++) output[at] = items[at];
  }
}

static void run_sort(const acc_team *team, const void *job, float *scratch) {
  order_rows(team, job, scratch, 0);
}

static void run_topk(const acc_team *team, const void *job, float *scratch) {
  order_rows(team, job, scratch, 1);
}

const acc_kernel acc_sort = {run_sort, scratch_for}, acc_topk = {run_topk, scratch_for};
