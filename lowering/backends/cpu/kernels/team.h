// The threads of a call, and how they divide work.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct acc_barrier acc_barrier;

typedef struct {
  int index, count;
  acc_barrier *barrier;
} acc_team;

// Return when every thread of the team has called it.
void acc_wait(const acc_team *team);

static inline int64_t acc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t acc_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t acc_ceildiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t acc_round_up(int64_t a, int64_t unit) { return acc_ceildiv(a, unit) * unit; }

static inline int64_t acc_floordiv(int64_t a, int64_t b) {
  return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

typedef struct {
  int64_t begin, end;
} acc_range;

static inline int64_t acc_length(acc_range range) { return range.end - range.begin; }

// Part `index` of a range, split into `parts` as evenly as it goes.
static inline acc_range acc_part(acc_range whole, int64_t parts, int64_t index) {
  const int64_t length = acc_length(whole);
  return (acc_range){whole.begin + length * index / parts, whole.begin + length * (index + 1) / parts};
}

static inline acc_range acc_share(const acc_team *team, int64_t total) {
  return acc_part((acc_range){0, total}, team->count, team->index);
}

// A share that starts at a multiple of `unit`.
static inline acc_range acc_share_in(const acc_team *team, int64_t total, int64_t unit) {
  const acc_range units = acc_share(team, acc_ceildiv(total, unit));
  return (acc_range){units.begin * unit, acc_min(units.end * unit, total)};
}
