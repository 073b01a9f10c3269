// Rows of a narrow embedding table, as floats.
#include "mixing.h"

// The first word of the row that an index names. Its others follow STRIP apart.
static const word *row_at(const acc_lookup_job *job, const word *strips, int64_t lines,
                          int64_t index) {
  const int64_t row = ((const int64_t *)job->indices.data)[index];
  return strips + (row - row % STRIP) * lines + row % STRIP;
}

static void look_up_bf16(const acc_team *team, const void *data, float *scratch) {
  const acc_lookup_job *job = data;
  const acc_range mine = acc_share(team, job->count);
  const int64_t features = job->features, lines = acc_round_up(features, 2 * CHUNK_LINES) / 2;
  for (int64_t index = mine.begin; index < mine.end; index++) {
    const word *from = row_at(job, job->table.data, lines, index);
    word *to = (word *)acc_row(&job->output, index);
    for (int64_t i = 0; i < features / 2; i++, from += STRIP) {
      to[2 * i] = *from << 16, to[2 * i + 1] = *from & 0xffff0000;
    }
    if (features % 2) to[features - 1] = *from << 16;
  }
}

static void unmix(const word *row, const float *factors, int64_t features, float *to) {
  const vec scale = (vec)words_splat(*row);
  for (int64_t at = 0; at < features; at += MIXED) {
    word words[CHUNK_LINES];
    for (int i = 0; i < CHUNK_LINES; i++) words[i] = *(row += STRIP);
    vec chunk[4 * SLAB];
    UNROLL for (int i = 0; i < 4 * SLAB; i++) {
      const vec_bits stored = words_load(words + i % SLAB * LANES) >> i / SLAB * 8 & 0xff;
      chunk[i] = ints_to_floats((vec_int)stored - 128);
    }
    mix(chunk);
    for (int64_t i = at; i < acc_min(at + MIXED, features); i += LANES) {
      vec_store_some(to + i, chunk[(i - at) / LANES] * vec_load(factors + i) * scale, features - i);
    }
  }
}

static void look_up_int8(const acc_team *team, const void *data, float *scratch) {
  const acc_lookup_job *job = data;
  const acc_range mine = acc_share(team, job->count);
  const int64_t padded = acc_round_up(job->features, MIXED);
  for (int64_t index = mine.begin; index < mine.end; index++) {
    const word *row = row_at(job, (const word *)job->table.data + padded, 1 + padded / 4, index);
    unmix(row, job->table.data, job->features, acc_row(&job->output, index));
  }
}

const acc_kernel acc_bf16_lookup = {look_up_bf16}, acc_int8_lookup = {look_up_int8};
