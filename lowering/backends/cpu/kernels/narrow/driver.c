// A linear layer in any narrow format.
//
// The rows are cut into tiles, and those into blocks, which pass over each strip of weights. A
// thread narrows a block for itself and waits for nobody, unless several threads would each narrow
// the same tiles. Then the team narrows them all first.
#include "../caches.h"
#include "../streams.h"
#include "narrow.h"

#define PANEL 64  // outputs that a thread takes at a time, with many rows
#define BLOCK_ROWS 240
#define LEAST_BLOCK_ROWS 72

// Estimates, in products of a chunk of a strip with a chunk of one row.
#define READ_COST 14    // reading the former from main memory
#define EXPAND_COST 3   // expanding it
#define FOREIGN_COST 2  // fetching the latter from another core

typedef struct {
  const acc_format *format;
  const acc_narrow_job *job;
  int64_t chunks, strips, strip_words;
  int64_t row_parts, column_parts;  // how many threads share the rows, and how many the outputs
  int64_t tiles, height, taller;    // the first `taller` tiles have one row more
  int64_t blocks, panel;            // of each thread, and in strips
  int is_shared;                    // whether the team narrows the rows together
} plan;

static int expands(const acc_format *f, int64_t rows) { return f->expand && rows > f->most_rows; }

static int64_t most_rows_of_a_block(const acc_format *f, int64_t chunks) {
  const int64_t fitting = acc_core_cache() / 2 / (chunks * f->bytes);
  return acc_min(acc_max(fitting, LEAST_BLOCK_ROWS), BLOCK_ROWS);
}

// The scratch has a room for each thread, which takes a mixed row or an expanded strip. Then come
// a block for each, and its scales. None of that depends on the split, since the runtime may grant
// fewer threads than were planned for.
typedef struct {
  int64_t room, rows, block;  // in words, but for the rows
} space;

static space space_of(const acc_format *f, const acc_narrow_job *job) {
  const int64_t chunks = acc_ceildiv(job->inputs, f->inputs);
  const int64_t rows = acc_min(job->rows, most_rows_of_a_block(f, chunks));
  return (space){chunks * (expands(f, rows) ? f->expanded_lines * STRIP : f->inputs), rows,
                 acc_round_up(rows * (chunks * f->bytes / sizeof(word) + 1), STRIP)};
}

static int64_t row_parts_for(const acc_format *f, int64_t rows, int64_t strips, int threads) {
  int64_t best = 1;
  float least = __builtin_inff();
  for (int64_t parts = 1; parts <= acc_min(threads, acc_ceildiv(rows, TILE_ROWS)); parts++) {
    const float height = acc_ceildiv(rows, parts), read = READ_COST * f->lines / CHUNK_LINES;
    const float strip =
        __builtin_sqrtf(height * height + read * read) + EXPAND_COST * expands(f, height);
    const int64_t sharers = threads / parts;
    const float cost =
        strip * acc_ceildiv(strips, sharers) + FOREIGN_COST * height * (sharers - 1) / sharers;
    if (cost < least) least = cost, best = parts;
  }
  return best;
}

static plan plan_of(const acc_format *f, const acc_narrow_job *job, int threads) {
  plan p = {f, job, acc_ceildiv(job->inputs, f->inputs), acc_ceildiv(job->outputs, STRIP)};
  p.strip_words = (f->is_scaled + p.chunks * f->lines) * STRIP;
  const int64_t rows = job->rows;
  p.row_parts = row_parts_for(f, rows, p.strips, threads);
  p.column_parts = threads / p.row_parts;
  p.tiles = acc_min(acc_round_up(acc_ceildiv(rows, TILE_ROWS), p.row_parts), rows);
  p.height = rows / p.tiles, p.taller = rows % p.tiles;
  const int64_t most = most_rows_of_a_block(f, p.chunks);
  p.is_shared = p.tiles > 1 && p.column_parts > 1 && rows <= threads * most;
  p.blocks = acc_ceildiv(p.tiles, p.row_parts * (most / TILE_ROWS));
  p.panel = PANEL / STRIP;
  if (p.tiles == 1) {
    const int64_t own = acc_ceildiv(p.strips, p.column_parts);
    p.panel = acc_ceildiv(own, acc_streamed_parts(own, p.strip_words * sizeof(word)));
  }

  return p;
}

// The taller tiles are spread among the others, so that equal numbers of tiles are equal work.
static int64_t first_row_of(const plan *p, int64_t tile) {
  return tile * p->height + (p->taller ? tile * p->taller / p->tiles : 0);
}

// A thread's view of the narrowed rows.
typedef struct {
  word *room;
  char *rows;
  float *scales;
  int64_t first;  // the row that those start with
} narrowed;

static char *tile_at(const plan *p, const narrowed *n, int64_t row) {
  return n->rows + (row - n->first) * p->chunks * p->format->bytes;
}

static void narrow_tiles(const plan *p, const narrowed *n, acc_range tiles) {
  const acc_format *f = p->format;
  const acc_narrow_job *job = p->job;
  acc_narrowing each = {NULL, job->weights.data, job->inputs, p->chunks, (float *)n->room};
  for (int64_t tile = tiles.begin, row = first_row_of(p, tile); tile < tiles.end; tile++) {
    const int64_t end = first_row_of(p, tile + 1);
    each.to = tile_at(p, n, row), each.stride = (end - row) * f->bytes;
    for (; row < end; row++, each.to += f->bytes) {
      each.values = acc_row(&job->input, row);
      n->scales[row - n->first] = f->narrow(&each);
    }
  }
}

static const word *strip_at(const plan *p, int64_t strip) {
  const int64_t factors = p->format->is_scaled * p->chunks * p->format->inputs;
  return (const word *)p->job->weights.data + factors + strip * p->strip_words;
}

INLINE void write_as(const plan *p, const word *sums, const float *scales, acc_range rows,
                     int64_t strip, const int is_scaled, const int adds) {
  const acc_narrow_job *job = p->job;
  const vec low = vec_splat(job->low), high = vec_splat(job->high);
  const int64_t stride = job->output.strides[0], added_stride = job->residual.strides[0];
  for (int64_t i = 0; i < STRIP && strip * STRIP + i < job->outputs; i += LANES) {
    const int64_t column = strip * STRIP + i, count = job->outputs - column;
    const vec scale = is_scaled ? (vec)words_load(strip_at(p, strip) + i) : (vec){0};
    const vec bias =
        job->bias.data ? vec_load_some((const float *)job->bias.data + column, count) : (vec){0};
    const float *added = adds ? acc_row(&job->residual, rows.begin) + column : NULL;
    float *to = acc_row(&job->output, rows.begin) + column;
    for (int64_t r = 0; r < acc_length(rows); r++) {
      const vec_bits sum = words_load(sums + r * STRIP + i);
      vec y = is_scaled ? vec_fma(ints_to_floats((vec_int)sum) * scale, vec_splat(scales[r]), bias)
                        : (vec)sum + bias;
      if (adds) y += vec_load_some(added + r * added_stride, count);
      vec_store_some(to + r * stride, vec_clamp(y, low, high), count);
    }
  }
}

static void write_results(const plan *p, const narrowed *n, const word *sums, acc_range rows,
                          int64_t strip) {
  const float *scales = n->scales + (rows.begin - n->first);
  const int adds = p->job->residual.data != NULL;
  if (p->format->is_scaled) {
    adds ? write_as(p, sums, scales, rows, strip, 1, 1)
         : write_as(p, sums, scales, rows, strip, 1, 0);
  } else {
    adds ? write_as(p, sums, scales, rows, strip, 0, 1)
         : write_as(p, sums, scales, rows, strip, 0, 0);
  }
}

// Zero a tile's sums, and ask for the memory that `write_results` will want.
INLINE void begin_tile(const acc_narrow_job *job, word *sums, acc_range rows, int64_t strip) {
  const acc_view *added = job->residual.data ? &job->residual : &job->output;
  for (int64_t row = rows.begin; row < rows.end; row++, sums += STRIP) {
    UNROLL for (int i = 0; i < STRIP; i += LANES) words_store(sums + i, (vec_bits){0});
    UNROLL for (int i = 0; i < STRIP; i += 16) {
      __builtin_prefetch(acc_row(&job->output, row) + strip * STRIP + i, 1);
      __builtin_prefetch(acc_row(added, row) + strip * STRIP + i);
    }
  }
}

// Pass a block's tiles over a strip, and meanwhile prefetch the next.
static void multiply_strip(const plan *p, const narrowed *n, const int64_t *first_rows,
                           int64_t tiles, int64_t strip) {
  const acc_format *f = p->format;
  acc_tile *const *by_height = f->tiles;
  acc_operands operands = {
      .weights = strip_at(p, strip) + f->is_scaled * STRIP,
      .chunks = p->chunks,
      .next = (const char *)strip_at(p, strip + 1),
      .step = acc_ceildiv(p->strip_words * sizeof(word), tiles * p->chunks),
  };
  if (expands(f, first_rows[tiles] - first_rows[0])) {
    f->expand(operands.weights, p->chunks, n->room);
    operands.weights = n->room, by_height = f->expanded_tiles;
  }
  for (int64_t tile = 0; tile < tiles; tile++, operands.next += p->chunks * operands.step) {
    const acc_range rows = {first_rows[tile], first_rows[tile + 1]};
    _Alignas(64) word sums[TILE_ROWS * STRIP];
    begin_tile(p->job, sums, rows, strip);
    operands.rows = tile_at(p, n, rows.begin);
    by_height[acc_length(rows) - 1](&operands, sums);
    write_results(p, n, sums, rows, strip);
  }
}

// Pass the job's only tile over some strips, taking turns among them as streams.h explains.
static void stream_strips(const plan *p, const narrowed *n, acc_range strips) {
  const acc_format *f = p->format;
  const acc_range rows = {0, p->job->rows};
  const int is_expanded = expands(f, rows.end);
  acc_tile *const tile = (is_expanded ? f->expanded_tiles : f->tiles)[rows.end - 1];
  const int64_t apart = acc_ceildiv(acc_length(strips), STREAMS);
  for (int64_t first = strips.begin; first < strips.begin + apart; first++) {
    _Alignas(64) word sums[STREAMS][TILE_ROWS * STRIP];
    int streams = 0;
    for (int64_t strip = first; strip < strips.end; strip += apart) {
      begin_tile(p->job, sums[streams++], rows, strip);
    }
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
      const word *weights = strip_at(p, first) + (f->is_scaled + chunk * f->lines) * STRIP;
      acc_operands operands = {n->rows + chunk * rows.end * f->bytes, .chunks = 1,
                               .step = STREAM_LEAD ? f->lines * STRIP * sizeof(word) : 0};
      for (int i = 0; i < streams; i++) {
        operands.weights = weights + i * apart * p->strip_words;
        operands.next = (const char *)operands.weights + STREAM_LEAD;
        if (is_expanded) f->expand(operands.weights, 1, n->room), operands.weights = n->room;
        tile(&operands, sums[i]);
      }
    }
    for (int i = 0; i < streams; i++) write_results(p, n, sums[i], rows, first + i * apart);
  }
}

static void multiply_panel(const plan *p, const narrowed *n, acc_range tiles, acc_range strips) {
  int64_t first_rows[BLOCK_ROWS / TILE_ROWS + 1];
  const int64_t count = acc_length(tiles);
  for (int64_t i = 0; i <= count; i++) first_rows[i] = first_row_of(p, tiles.begin + i);
  if (p->tiles == 1) {
    stream_strips(p, n, strips);
  } else {
    for (int64_t at = strips.begin; at < strips.end; at++) {
      multiply_strip(p, n, first_rows, count, at);
    }
  }
  const acc_range columns = {strips.begin * STRIP, acc_min(strips.end * STRIP, p->job->outputs)};
  acc_finish(&p->job->epilogue, (acc_range){first_rows[0], first_rows[count]}, columns);
}

static void run(const acc_format *f, const acc_team *team, const acc_narrow_job *job,
                float *scratch) {
  if (job->rows == 0) return;
  const plan p = plan_of(f, job, team->count);
  const space s = space_of(f, job);
  narrowed n = {.room = (word *)scratch + team->index * s.room};
  n.rows = (char *)(scratch + team->count * s.room + !p.is_shared * team->index * s.block);
  n.scales = (float *)tile_at(&p, &n, p.is_shared ? job->rows : s.rows);
  if (p.is_shared) {
    narrow_tiles(&p, &n, acc_share(team, p.tiles));
    acc_wait(team);
  }

  const int64_t blocks = p.row_parts * p.blocks;
  const int64_t panels = acc_ceildiv(p.strips, p.column_parts * p.panel);  // of each thread
  const float work = (float)(job->rows + READ_COST) * p.strips * p.strip_words * (panels > 1);
  acc_queue queue = acc_queue_of(team, team->count * p.blocks * panels, work);
  for (int64_t item, held = -1; (item = acc_take(&queue)) >= 0;) {
    const int64_t owner = item / panels / p.blocks;
    const int64_t block = owner / p.column_parts * p.blocks + item / panels % p.blocks;
    const acc_range own =
        acc_part((acc_range){0, p.strips}, p.column_parts, owner % p.column_parts);
    const acc_range tiles = acc_part((acc_range){0, p.tiles}, blocks, block);
    const int64_t first = own.begin + item % panels * p.panel;
    if (block >= blocks || first >= own.end || acc_length(tiles) == 0) continue;
    if (!p.is_shared && block != held) {
      held = block, n.first = first_row_of(&p, tiles.begin);
      acc_open_stream(strip_at(&p, first));  // it fills while the rows are narrowed
      narrow_tiles(&p, &n, tiles);
    }
    multiply_panel(&p, &n, tiles, (acc_range){first, acc_min(first + p.panel, own.end)});
  }
}

static int64_t scratch_for(const acc_format *f, const acc_narrow_job *job, int threads) {
  const space s = space_of(f, job);
  return threads * (s.room + s.block);
}

#define KERNEL(name)                                                              \
  static void run_##name(const acc_team *team, const void *job, float *scratch) { \
    run(&acc_##name##_format, team, job, scratch);                                \
  }                                                                               \
  static int64_t scratch_for_##name(const void *job, int threads) {               \
    return scratch_for(&acc_##name##_format, job, threads);                       \
  }                                                                               \
  const acc_kernel acc_##name = {run_##name, scratch_for_##name}

KERNEL(fp16);
KERNEL(bf16);
KERNEL(int8);
KERNEL(int4);
