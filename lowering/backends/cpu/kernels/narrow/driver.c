// A linear layer or a convolution in any narrow format.
//
// The team first narrows the input, with its padding made real. Then each block of output pixels
// passes over each panel. Integers have a scale for each pixel if the kernel sees one pixel, and
// otherwise for each image.
#include "narrow.h"

#define BLOCK_ROWS 240
#define LINE_WORDS 16
#define RUN_FLOATS 2048  // of pixels whose scales are found together, so that the divisions overlap

// Sizes, and places in the scratch memory, in words.
typedef struct {
  int64_t height, width, words;  // of the narrowed input, and of one of its pixels
  int64_t depth;                 // of a whole row of the product
  int is_pointwise;
  int64_t scalings, spans, expanded, end;
} plan;

static plan plan_of(const acc_format *f, const acc_layer_job *l, int threads) {
  plan p = {
      .height = l->y.size + 2 * l->y.padding,
      .width = l->x.size + 2 * l->x.padding,
      .words = acc_round_up(l->channels, f->unit) / f->per_word,
      .is_pointwise = l->y.kernel * l->x.kernel == 1 && !l->y.padding && !l->x.padding,
  };
  const int64_t pixels = l->batch * p.height * p.width;
  p.depth = l->y.kernel * l->x.kernel * p.words;
  p.scalings = acc_round_up(pixels * p.words, LINE_WORDS);
  p.spans = p.scalings + (p.is_pointwise ? pixels : l->batch) * sizeof(acc_scaling) / sizeof(word);
  p.expanded =
      acc_round_up(p.spans + l->batch * l->y.size * sizeof(acc_span) / sizeof(word), LINE_WORDS);
  p.end = p.expanded + (f->is_compressed ? threads * p.depth * l->panel : 0);
  return p;
}

int64_t acc_narrow_scratch(const acc_format *f, const acc_layer_job *l, int threads) {
  return plan_of(f, l, threads).end;
}

static const float *line_of(const acc_layer_job *l, int64_t image, int64_t y) {
  return acc_row(&l->input, image) + y * l->input.strides[2];
}

static void narrow_pixels(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                          const plan *p, word *scratch) {
  acc_scaling *scalings = (acc_scaling *)(scratch + p->scalings);
  const acc_range mine = acc_share(team, l->batch * p->height * p->width);
  const int64_t stride = l->input.strides[3], most = acc_ceildiv(RUN_FLOATS, l->channels);
  for (int64_t at = mine.begin; at < mine.end;) {
    const int64_t line = at / p->width, x = at % p->width;
    const int64_t count = acc_min(acc_min(mine.end - at, p->width - x), most);
    const float *first = line_of(l, line / p->height, line % p->height) + x * stride;
    for (int64_t i = 0; i < count; i++) {
      const float *pixel = first + i * stride;
      scalings[at + i] =
          f->is_scaled ? acc_scaling_for(acc_span_of(pixel, 1, 0, l->channels)) : (acc_scaling){0};
    }
    for (int64_t i = 0; i < count; i++, at++) {
      f->narrow(first + i * stride, l->channels, scalings[at], scratch + at * p->words, p->words);
    }
  }
}

static acc_scaling scaling_of_lines(const acc_span *spans, int64_t count) {
  acc_span all = {0, 0};
  for (int64_t y = 0; y < count && all.high == all.high; y++) {
    if (spans[y].low < all.low) all.low = spans[y].low;
    if (!(spans[y].high <= all.high)) all.high = spans[y].high;
  }
  return acc_scaling_for(all);
}

static void narrow_line(const acc_format *f, const acc_layer_job *l, const plan *p,
                        const float *line, acc_scaling scaling, word *to) {
  const int64_t margin = l->x.padding * p->words, stride = l->input.strides[3];
  f->narrow(NULL, 0, scaling, to, margin);
  to += margin;
  if (stride == l->channels && l->channels == p->words * f->per_word) {
    return f->narrow(line, l->x.size * stride, scaling, to, l->x.size * p->words + margin);
  }
  for (int64_t x = 0; x < l->x.size; x++, to += p->words) {
    f->narrow(line + x * stride, l->channels, scaling, to, p->words);
  }
  f->narrow(NULL, 0, scaling, to, margin);
}

static void narrow_images(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                          const plan *p, word *scratch) {
  acc_span *spans = (acc_span *)(scratch + p->spans);
  if (f->is_scaled) {
    const acc_range mine = acc_share(team, l->batch * l->y.size);
    for (int64_t at = mine.begin; at < mine.end; at++) {
      const float *line = line_of(l, at / l->y.size, at % l->y.size);
      spans[at] = acc_span_of(line, l->x.size, l->input.strides[3], l->channels);
    }
    acc_wait(team);
  }
  const acc_range mine = acc_share(team, l->batch * p->height);
  acc_scaling scaling = {0};
  for (int64_t at = mine.begin; at < mine.end; at++) {
    const int64_t image = at / p->height, is_first = at % p->height == 0;
    if (f->is_scaled && (is_first || at == mine.begin)) {
      scaling = scaling_of_lines(spans + image * l->y.size, l->y.size);
    }
    if (is_first) ((acc_scaling *)(scratch + p->scalings))[image] = scaling;
    const int64_t y = at % p->height - l->y.padding;
    word *to = scratch + at * p->width * p->words;
    if (y >= 0 && y < l->y.size) {
      narrow_line(f, l, p, line_of(l, image, y), scaling, to);
    } else {
      f->narrow(NULL, 0, scaling, to, p->width * p->words);
    }
  }
}

typedef struct {
  acc_range pixels;
  const word *a[BLOCK_ROWS];
  acc_scaling scalings[BLOCK_ROWS];
} block;

static void point_at_input(const acc_layer_job *l, const plan *p, const word *scratch, block *b) {
  const acc_scaling *scalings = (const acc_scaling *)(scratch + p->scalings);
  int64_t x = b->pixels.begin % l->x.out_size, y = b->pixels.begin / l->x.out_size;
  int64_t image = y / l->y.out_size;
  y %= l->y.out_size;
  for (int64_t row = 0; row < acc_length(b->pixels); row++) {
    const int64_t corner = (image * p->height + y * l->y.stride) * p->width + x * l->x.stride;
    b->a[row] = scratch + corner * p->words;
    b->scalings[row] = scalings[p->is_pointwise ? corner : image];
    if (++x == l->x.out_size) x = 0, y++;
    if (y == l->y.out_size) y = 0, image++;
  }
}

static void multiply_panel(const acc_format *f, const acc_layer_job *l, const plan *p,
                           const block *b, int64_t panel, word *expanded) {
  const int64_t header = f->is_scaled ? HEADER_ROWS * l->panel : 0;
  const int64_t bytes =
      header * sizeof(word) + p->depth * f->per_word / f->unit * f->bytes * l->panel;
  const word *weights = (const word *)((const char *)l->weights.data + panel * bytes);
  const int64_t pixel = b->pixels.begin, column = panel * l->panel;
  const int64_t columns = acc_min(l->panel, l->out_channels - column);
  const int64_t x_taps = l->x.dilation == 1 ? 1 : l->x.kernel;  // adjacent pixels are one run
  f->multiply(&(acc_narrow_product){
      .a = b->a,
      .scalings = b->scalings,
      .rows = acc_length(b->pixels),
      .y_taps = l->y.kernel,
      .x_taps = x_taps,
      .y_step = l->y.dilation * p->width * p->words,
      .x_step = l->x.dilation * p->words,
      .depth = l->x.kernel / x_taps * p->words,
      .header = weights,
      .b = weights + header,
      .panel = l->panel,
      .expanded = expanded,
      .cold = (const char *)weights + bytes,
      .cold_bytes = bytes,
      .c = acc_row(&l->output, pixel) + column,
      .c_stride = l->output.strides[0],
      .columns = columns,
      .bias = l->bias.data ? (const float *)l->bias.data + column : NULL,
      .addend = l->residual.data ? acc_row(&l->residual, pixel) + column : NULL,
      .addend_stride = l->residual.strides[0],
      .low = l->low,
      .high = l->high,
  });
  acc_finish(&l->epilogue, b->pixels, (acc_range){column, column + columns});
}

void acc_run_narrow(const acc_format *f, const acc_team *team, const acc_layer_job *l,
                    float *memory) {
  const acc_range pixels = {0, l->batch * l->y.out_size * l->x.out_size};
  if (pixels.end == 0) return;
  const plan p = plan_of(f, l, team->count);
  word *scratch = (word *)memory;
  (p.is_pointwise ? narrow_pixels : narrow_images)(f, team, l, &p, scratch);
  acc_wait(team);

  // Threads share the panels of a block, unless there are too few to go round.
  const int64_t panels = acc_ceildiv(l->out_channels, l->panel);
  int64_t blocks = acc_ceildiv(pixels.end, BLOCK_ROWS);
  if (blocks * panels < 4 * team->count && blocks * panels % team->count) {
    blocks = acc_min(acc_round_up(blocks, team->count), acc_ceildiv(pixels.end, TILE_ROWS));
  }
  word *expanded =
      f->is_compressed ? scratch + p.expanded + team->index * p.depth * l->panel : NULL;
  acc_queue queue =
      acc_queue_of(team, blocks * panels, (float)pixels.end * l->out_channels * p.depth);
  block b;
  for (int64_t item, pointed_at = -1; (item = acc_take(&queue)) >= 0;) {
    if (item / panels != pointed_at) {
      b.pixels = acc_part(pixels, blocks, pointed_at = item / panels);
      point_at_input(l, &p, scratch, &b);
    }
    multiply_panel(f, l, &p, &b, item % panels, expanded);
  }
}
