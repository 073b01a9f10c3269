// The threads of a call, and how they divide work.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The threads of a call meet between steps. Those that take part in a step wait inside it, between
// its *rounds*. All the counters start at 0.
enum { ACC_INSIDE, ACC_BETWEEN };

typedef struct {
  _Alignas(64) _Atomic int64_t taken[2][2];  // from its share: by the parity of meeting and round
  int meetings, rounds;                      // so far, and since the last meeting
  _Alignas(64) _Atomic int arrived[2];       // of the group that it is the first of, at each gate
} acc_member;

typedef struct {
  _Alignas(64) _Atomic int arrived;
  _Atomic unsigned openings, sleepers;
} acc_gate;

typedef struct {
  int index, count;
  acc_member *members;
  acc_gate *gates;  // inside a step, and between two
} acc_team;

// Each returns when every thread of the team has called it. `acc_wait` is for kernels.
void acc_wait(const acc_team *team);
void acc_meet(const acc_team *team);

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
  return (acc_range){whole.begin + length * index / parts,
                     whole.begin + length * (index + 1) / parts};
}

static inline acc_range acc_share(const acc_team *team, int64_t total) {
  return acc_part((acc_range){0, total}, team->count, team->index);
}

// A share that starts at a multiple of `unit`.
static inline acc_range acc_share_in(const acc_team *team, int64_t total, int64_t unit) {
  const acc_range units = acc_share(team, acc_ceildiv(total, unit));
  return (acc_range){units.begin * unit, acc_min(units.end * unit, total)};
}

// Hands a thread its share of some items, and then those that its neighbours have not begun. Cores
// differ in speed, and another program may be using half of one. A round has at most one queue.
typedef struct {
  const acc_team *team;
  int64_t total;
  int owner, owners_left;
  acc_range share;
  int is_shared;
} acc_queue;

// `work` is roughly the multiply-adds in all the items.
acc_queue acc_queue_of(const acc_team *team, int64_t total, float work);

// The next item, or -1.
int64_t acc_take(acc_queue *queue);
