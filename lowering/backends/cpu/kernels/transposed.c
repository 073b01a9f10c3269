// Transposed convolution. A product gives what some input pixels add through a panel of taps, and
// that is added to the output while it is in cache.
//
// A thread owns a block of the output: a band of pixels, by some channels. A tap keeps pixels in
// order, so the inputs that it lands in a band are one range. Sums are in the order of the taps.
#include "gemm.h"

#define BLOCK_ROWS 96    // whose products take half of the first-level cache
#define BAND_INPUTS 384  // pixels, over which each panel of weights passes
// A panel of several taps is multiplied by the inputs of all of them. A band is this many times as
// long as the distance between those taps, which bounds the waste.
#define BAND_SPANS 8

// Where a tap lands input 0 along each axis, and the inputs that it may land in the band.
typedef struct {
  int64_t z, y, x;
  acc_range inputs;
  acc_range inside;  // the cells along x that it lands in the output
} landing;

static int64_t taps_of(const acc_transposed_job *t) {
  return t->z.kernel * t->y.kernel * t->x.kernel;
}

static int64_t floats_per_thread(const acc_transposed_job *t) {
  return BLOCK_ROWS * MAX_PANEL + acc_round_up(taps_of(t) * sizeof(landing) / sizeof(float), LINE);
}

static int64_t scratch_for(const void *job, int threads) {
  return threads * floats_per_thread(job);
}

// The first cell that lands at or after `place`, or the size if none does.
static int64_t first_cell(const acc_axis *axis, int64_t origin, int64_t place) {
  return acc_min(acc_ceildiv(acc_max(place - origin, 0), axis->stride), axis->size);
}

// The same for pixels.
static int64_t first_input(const acc_transposed_job *t, const landing *l, int64_t pixel) {
  const acc_axis *axes[] = {&t->z, &t->y, &t->x};
  const int64_t line = pixel / t->x.out_size, plane = line / t->y.out_size;
  const int64_t places[] = {plane % t->z.out_size, line % t->y.out_size, pixel % t->x.out_size};
  const int64_t origins[] = {l->z, l->y, l->x};
  int64_t input = plane / t->z.out_size;
  for (int at = 0, is_past = 0; at < 3; at++) {
    const int64_t cell = is_past ? 0 : first_cell(axes[at], origins[at], places[at]);
    is_past |= cell == axes[at]->size || cell * axes[at]->stride + origins[at] != places[at];
    input = input * axes[at]->size + cell;
  }
  return acc_min(input, t->batch * t->z.size * t->y.size * t->x.size);
}

static landing landing_of(const acc_transposed_job *t, int64_t tap) {
  const int64_t row = tap / t->x.kernel;
  landing l = {row / t->y.kernel * t->z.dilation - t->z.padding,
               row % t->y.kernel * t->y.dilation - t->y.padding,
               tap % t->x.kernel * t->x.dilation - t->x.padding};
  l.inside = (acc_range){first_cell(&t->x, l.x, 0), first_cell(&t->x, l.x, t->x.out_size)};
  return l;
}

// Rows of floats, one for each of some inputs.
typedef struct {
  acc_range inputs;
  const float *first;
  int64_t stride;
  const float *factors;  // if not null, a row is at most a vector, and is multiplied by this one
} addends;

// In narrower steps, and not under a mask: a masked load waits for any store that it overlaps.
INLINE void add_rows(float *to, int64_t step, const float *from, int64_t stride, int64_t rows,
                     const int64_t count) {
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  typedef float two __attribute__((vector_size(8), aligned(4), may_alias));
  for (; rows > 0; rows--, to += step, from += stride) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) vec_store(to + i, vec_load(to + i) + vec_load(from + i));
    for (; i + 4 <= count; i += 4) *(four *)(to + i) += *(const four *)(from + i);
    if (count & 2) *(two *)(to + i) += *(const two *)(from + i);
    if (count & 1) to[count - 1] += from[count - 1];
  }
}

INLINE void add_line(float *to, int64_t step, const addends *a, int64_t input, int64_t rows,
                     int64_t count) {
  const int64_t stride = a->stride;
  const float *from = a->first + (input - a->inputs.begin) * stride;
  if (a->factors) {
    for (const vec w = vec_load(a->factors); rows > 0; rows--, to += step, from += stride) {
      vec_store_some(to, vec_fma(vec_load_some(from, count), w, vec_load_some(to, count)), count);
    }
    return;
  }
#define WITH_A_KNOWN(count) \
  case count:               \
    return add_rows(to, step, from, stride, rows, count);
  switch (count) { WITH_A_KNOWN(1) WITH_A_KNOWN(2) WITH_A_KNOWN(3) WITH_A_KNOWN(4) WITH_A_KNOWN(8) }
  add_rows(to, step, from, stride, rows, count);
}

// Add each row to these channels of the pixel where the tap lands its input.
static void scatter(const acc_transposed_job *t, const landing *l, const addends *a,
                    acc_range channels) {
  const int64_t begin = acc_max(a->inputs.begin, l->inputs.begin), width = t->x.size;
  const int64_t end = acc_min(a->inputs.end, l->inputs.end);
  if (begin >= end) return;
  int64_t line = begin / width, y = line % t->y.size, z = line / t->y.size;
  int64_t image = z / t->z.size;
  z %= t->z.size;
  for (int64_t start = line * width; start < end; start += width) {
    const int64_t to_z = z * t->z.stride + l->z, to_y = y * t->y.stride + l->y;
    if (to_z >= 0 && to_z < t->z.out_size && to_y >= 0 && to_y < t->y.out_size) {
      const int64_t x = acc_max(l->inside.begin, begin - start);
      const int64_t to_line = (image * t->z.out_size + to_z) * t->y.out_size + to_y;
      float *to = acc_row(&t->output, to_line * t->x.out_size + x * t->x.stride + l->x);
      add_line(to + channels.begin, t->x.stride * t->output.strides[0], a, start + x,
               acc_min(l->inside.end, end - start) - x, acc_length(channels));
    }
    if (++y == t->y.size) y = 0, z++;
    if (z == t->z.size) z = 0, image++;
  }
}

// The panel that starts at column `first` of a group's weights.
static void add_panel(const acc_transposed_job *t, const landing *landings, int64_t group,
                      int64_t first, float *products) {
  const int64_t out = t->out_channels, all = taps_of(t) * out, end = acc_min(first + t->panel, all);
  const acc_range taps = {first / out, acc_ceildiv(end, out)};
  acc_range needed = landings[taps.begin].inputs;
  for (int64_t tap = taps.begin + 1; tap < taps.end; tap++) {
    needed.begin = acc_min(needed.begin, landings[tap].inputs.begin);
    needed.end = acc_max(needed.end, landings[tap].inputs.end);
  }
  const int64_t packed_before = group * acc_round_up(all, t->panel) + first;
  const int64_t blocks = acc_ceildiv(acc_length(needed), BLOCK_ROWS);
  for (int64_t block = 0; block < blocks; block++) {
    const acc_range inputs = acc_part(needed, blocks, block);
    const float *table[BLOCK_ROWS];
    acc_point_at_rows(table, acc_row(&t->input, inputs.begin), t->input.strides[0],
                      acc_length(inputs));
    acc_multiply(&(acc_product){
        .a = table,
        .a_offset = group * t->channels,
        .a_step = 1,
        .rows = acc_length(inputs),
        .taps = 1,
        .depth = t->channels,
        .b = (const float *)t->weights.data + packed_before * t->channels,
        .b_stride = t->panel,
        .c = products,
        .c_stride = MAX_PANEL,
        .columns = acc_round_up(end - first, LANES),
        .is_cold = 1,
    });
    for (int64_t tap = taps.begin; tap < taps.end; tap++) {
      const acc_range columns = {acc_max(first, tap * out), acc_min(end, (tap + 1) * out)};
      const int64_t shift = (group - tap) * out;
      scatter(t, &landings[tap], &(addends){inputs, products + columns.begin - first, MAX_PANEL},
              (acc_range){columns.begin + shift, columns.end + shift});
    }
  }
}

static void fill_with_bias(const acc_transposed_job *t, acc_range band, acc_range channels) {
  const int64_t stride = t->output.strides[0], count = acc_length(channels);
  float *to = acc_row(&t->output, band.begin) + channels.begin;
  // Narrow pixels that lie side by side are filled many at a time.
  const int64_t together = stride == count ? acc_max(MAX_PANEL / count, 1) : 1;
  for (int64_t i = 0; i < acc_min(together, acc_length(band)) * count; i++) {
    to[i] = t->bias.data ? ((const float *)t->bias.data)[channels.begin + i % count] : 0;
  }
  for (int64_t pixel = together; pixel < acc_length(band); pixel += together) {
    const int64_t floats = acc_min(together, acc_length(band) - pixel) * count;
    for (int64_t i = 0; i < floats; i += LANES) {
      vec_store_some(to + pixel * stride + i, vec_load_some(to + i, floats - i), floats - i);
    }
  }
}

// `channels` are one panel of each tap of a group, or some whole groups.
static void add_products(const acc_transposed_job *t, const landing *landings, acc_range channels,
                         float *products) {
  const int64_t out = t->out_channels, step = out % t->panel ? t->panel : out;
  for (int64_t c = channels.begin; c < channels.end; c += out) {
    for (int64_t first = c % out; first < taps_of(t) * out; first += step) {
      add_panel(t, landings, c / out, first, products);
    }
  }
}

static void add_depthwise(const acc_transposed_job *t, const landing *landings,
                          acc_range channels) {
  for (int64_t c = channels.begin; c < channels.end; c += LANES) {
    const float *factors = (const float *)t->weights.data + c * taps_of(t);
    for (const landing *l = landings; l < landings + taps_of(t); l++, factors += LANES) {
      const addends a = {l->inputs, acc_row(&t->input, l->inputs.begin) + c, t->input.strides[0],
                         factors};
      scatter(t, l, &a, (acc_range){c, acc_min(c + LANES, channels.end)});
    }
  }
}

// The most output pixels between where the first and the last tap of a panel land one input.
static int64_t widest_span(const acc_transposed_job *t) {
  const int64_t out = t->out_channels, all = taps_of(t) * out;
  int64_t widest = 0;
  for (int64_t first = 0; t->panel && out % t->panel && first < all; first += t->panel) {
    const landing a = landing_of(t, first / out);
    const landing b = landing_of(t, (acc_min(first + t->panel, all) - 1) / out);
    widest = acc_max(widest, ((b.z - a.z) * t->y.out_size + b.y - a.y) * t->x.out_size + b.x - a.x);
  }
  return widest;
}

static void run(const acc_team *team, const void *job, float *scratch) {
  const acc_transposed_job *t = job;
  float *products = scratch + team->index * floats_per_thread(t);
  landing *landings = (landing *)(products + BLOCK_ROWS * MAX_PANEL);
  const acc_range pixels = {0, t->batch * t->z.out_size * t->y.out_size * t->x.out_size};
  const int64_t out = t->out_channels, channels = t->groups * out;
  const int64_t width = t->panel && out % t->panel == 0 ? t->panel : acc_round_up(LINE, out);
  const int64_t columns = acc_ceildiv(channels, width);
  const int64_t stretch = t->z.stride * t->y.stride * t->x.stride;
  int64_t bands =
      acc_ceildiv(pixels.end, acc_max(BAND_INPUTS * stretch, BAND_SPANS * widest_span(t)));
  while (bands * columns % team->count) bands++;

  const float work = (float)pixels.end / stretch * taps_of(t) * t->channels * channels;
  acc_queue queue = acc_queue_of(team, bands * columns, work);
  for (int64_t item, landed_in = -1; (item = acc_take(&queue)) >= 0;) {
    const int64_t number = item / columns, first = item % columns * width;
    const acc_range band = acc_part(pixels, bands, number);
    for (int64_t tap = 0; number != landed_in && tap < taps_of(t); tap++) {
      landing *l = &landings[tap];
      *l = landing_of(t, tap);
      l->inputs = (acc_range){first_input(t, l, band.begin), first_input(t, l, band.end)};
    }
    landed_in = number;
    const acc_range mine = {first, acc_min(first + width, channels)};
    fill_with_bias(t, band, mine);
    t->panel ? add_products(t, landings, mine, products) : add_depthwise(t, landings, mine);
    acc_finish(&t->epilogue, band, mine);
  }
}

const acc_kernel acc_transposed = {run, scratch_for};
