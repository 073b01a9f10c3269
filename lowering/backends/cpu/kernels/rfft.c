// The Fourier transform of real rows, with one row in each lane, so that no pass shuffles.
//
// The even and odd samples of a row are taken for the parts of a complex one of half the length.
// That is transformed in place, by decimation in frequency, and the two are then told apart.
#include "kernels.h"
#include "vec.h"

#define NEAR_BYTES (24 * 1024)  // that stay in any first-level cache

typedef struct {
  vec re, im;
} pair;

INLINE pair plus(pair a, pair b) { return (pair){a.re + b.re, a.im + b.im}; }
INLINE pair minus(pair a, pair b) { return (pair){a.re - b.re, a.im - b.im}; }
INLINE pair times_i(pair a) { return (pair){-a.im, a.re}; }
INLINE pair plus_scaled(pair a, pair b, float by) {
  return (pair){a.re + b.re * by, a.im + b.im * by};
}
INLINE pair turned(pair a, const float *by) {
  return (pair){a.re * by[0] - a.im * by[1], a.re * by[1] + a.im * by[0]};
}

static int64_t points_of(const acc_rfft_job *job) { return job->length >> !(job->length % 2); }

// In pairs, for a thread: the points, and as many again for a butterfly of any size.
static int64_t room_for(const acc_rfft_job *job) { return 2 * points_of(job) + LANES; }

static int64_t workers_of(const acc_rfft_job *job, int threads) {
  return acc_min(threads, acc_ceildiv(job->rows, LANES));
}

static int64_t scratch_for(const void *job, int threads) {
  return workers_of(job, threads) * room_for(job) * 2 * LANES;
}

// Each butterfly transforms z[0], z[gap] and so on, then turns result r by `turns[2 * r * step]`.
INLINE void butterfly_2(pair *z, int64_t gap, const float *turns, int64_t step) {
  const pair a = z[0], b = z[gap];
  z[0] = plus(a, b), z[gap] = turned(minus(a, b), turns + 2 * step);
}

INLINE void butterfly_4(pair *z, int64_t gap, const float *turns, int64_t step) {
  const pair even = plus(z[0], z[2 * gap]), odd = plus(z[gap], z[3 * gap]);
  const pair across = minus(z[0], z[2 * gap]), up = times_i(minus(z[gap], z[3 * gap]));
  z[0] = plus(even, odd);
  z[gap] = turned(minus(across, up), turns + 2 * step);
  z[2 * gap] = turned(minus(even, odd), turns + 4 * step);
  z[3 * gap] = turned(plus(across, up), turns + 6 * step);
}

// Results r and radix - r have the same terms, but for the sign of their sines.
INLINE void butterfly_odd(pair *z, int64_t gap, const float *turns, int64_t step, int64_t root,
                          const int64_t radix, pair *folded) {
  const pair first = z[0];
  for (int64_t q = 1; 2 * q < radix; q++) {
    folded[q] = plus(z[q * gap], z[(radix - q) * gap]);
    folded[radix - q] = minus(z[q * gap], z[(radix - q) * gap]);
    z[0] = plus(z[0], folded[q]);
  }
  for (int64_t r = 1; 2 * r < radix; r++) {
    pair cosines = first, sines = {0};
    for (int64_t q = 1, angle = r; 2 * q < radix; q++, angle += r - (angle + r >= radix) * radix) {
      cosines = plus_scaled(cosines, folded[q], turns[2 * angle * root]);
      sines = plus_scaled(sines, folded[radix - q], turns[2 * angle * root + 1]);
    }
    z[r * gap] = turned(plus(cosines, times_i(sines)), turns + 2 * r * step);
    z[(radix - r) * gap] = turned(minus(cosines, times_i(sines)), turns + 2 * (radix - r) * step);
  }
}

INLINE void pass(const acc_rfft_job *job, pair *z, int64_t blocks, int64_t span,
                 const int64_t radix, pair *spare) {
  const float *turns = job->turns.data;
  const int64_t gap = span / radix, unit = job->length / span, root = job->length / radix;
  for (pair *end = z + blocks * span; z < end; z += span) {
    for (int64_t j = 0; j < gap; j++) {
      if (radix == 4) {
        butterfly_4(z + j, gap, turns, j * unit);
      } else if (radix == 2) {
        butterfly_2(z + j, gap, turns, j * unit);
      } else {
        butterfly_odd(z + j, gap, turns, j * unit, root, radix, spare);
      }
    }
  }
}

// Blocks that are too many to stay in cache are each finished before the next is begun.
static void transform(const acc_rfft_job *job, pair *z, int64_t blocks, int64_t span,
                      const int32_t *radix, pair *spare) {
  for (; span > 1; blocks *= *radix, span /= *radix++) {
    if (blocks > 1 && blocks * span * sizeof(pair) > NEAR_BYTES) {
      while (blocks--) transform(job, z + blocks * span, 1, span, radix, spare);
      return;
    }
    pair in_registers[5];
    UNROLL for (int small = 2; small <= 5; small++) {  // a copy of the loop for each
      if (*radix == small) pass(job, z, blocks, span, small, in_registers);
    }
    if (*radix > 5) pass(job, z, blocks, span, *radix, spare);
  }
}

static void load_rows(const acc_rfft_job *job, acc_range rows, pair *z) {
  const float *from[LANES], *window = job->window.data;
  for (int i = 0; i < LANES; i++) {
    const int64_t row = acc_min(rows.begin + i, rows.end - 1);
    from[i] = acc_matrix(&job->input, row / job->frames, row % job->frames);
  }
  for (int64_t time = 0, left = job->length; left > 0; time += LANES, left -= LANES) {
    const vec weights = window ? vec_load_some(window + time, left) : vec_splat(1);
    vec block[LANES];
    UNROLL for (int i = 0; i < LANES; i++) block[i] = vec_load_some(from[i] + time, left) * weights;
    vec_transpose(block);
    if (job->length % 2) {
      UNROLL for (int i = 0; i < LANES; i++) z[time + i] = (pair){block[i]};
    } else {
      UNROLL for (int i = 0; i < LANES; i += 2) z[(time + i) / 2] = (pair){block[i], block[i + 1]};
    }
  }
}

INLINE pair frequency(const acc_rfft_job *job, const pair *z, int64_t k) {
  const int32_t *places = job->places.data;
  const int64_t points = points_of(job);
  if (job->length % 2) return (pair){z[places[k]].re, k ? z[places[k]].im : (vec){0}};
  if (k == 0 || k == points) return (pair){k ? z->re - z->im : z->re + z->im};
  const pair own = z[places[k]], mirror = {z[places[points - k]].re, -z[places[points - k]].im};
  const pair odd = turned(minus(own, mirror), (const float *)job->turns.data + 2 * k);
  const pair twice = minus(plus(own, mirror), times_i(odd));
  return (pair){twice.re * 0.5f, twice.im * 0.5f};
}

static void store_rows(const acc_rfft_job *job, acc_range rows, const pair *z) {
  const int64_t count = job->length / 2 + 1;
  for (int64_t k = 0; k < count; k += LANES) {
    vec parts[2][LANES];
    UNROLL for (int i = 0; i < LANES; i++) {
      const pair value = frequency(job, z, acc_min(k + i, count - 1));
      parts[0][i] = value.re * job->scale, parts[1][i] = value.im * job->scale;
    }
    for (int part = 0; part < 2; part++) {
      vec_transpose(parts[part]);
      for (int64_t row = rows.begin; row < rows.end; row++) {
        vec_store_some(acc_matrix(&job->output, row, part) + k, parts[part][row - rows.begin],
                       count - k);
      }
    }
  }
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_rfft_job *job = data;
  const int64_t workers = workers_of(job, team->count), points = points_of(job);
  if (team->index >= workers) return;
  pair *z = (pair *)scratch + team->index * room_for(job);
  const acc_range all = {0, acc_ceildiv(job->rows, LANES)},
                  mine = acc_part(all, workers, team->index);
  for (int64_t group = mine.begin; group < mine.end; group++) {
    const acc_range rows = {group * LANES, acc_min((group + 1) * LANES, job->rows)};
    load_rows(job, rows, z);
    transform(job, z, 1, points, job->radices.data, z + points);
    store_rows(job, rows, z);
  }
}

const acc_kernel acc_rfft = {run, scratch_for};
