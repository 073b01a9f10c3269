// Counts what each thread of a program does between two barriers, for many_cores.py.
//
// The program is compiled to call a hook at each load and store, and linked so that its barriers
// pass through here.
#include <stdlib.h>

#include "team.h"

#define MOST_ROUNDS 16  // in a step; later ones are added to the last
#define TABLE (1 << 19)
#define PROBES 8

typedef struct {
  int64_t accesses, lines;
} tally;

__attribute__((visibility("default"))) tally *tallies;  // [step][round][thread]
__attribute__((visibility("default"))) int64_t steps, threads;

static _Thread_local struct {
  tally tally;
  int64_t step, round;
  uint64_t stamp, *seen;  // each line that it has touched, beside the stamp of the round
} own __attribute__((tls_model("initial-exec")));

static inline void touch(uintptr_t address) {
  own.tally.accesses++;
  if (!own.seen) own.seen = calloc(TABLE + PROBES, sizeof *own.seen), own.stamp = 1;
  const uint64_t line = address / 64, entry = own.stamp << 42 | line;
  uint64_t *place = own.seen + (line + (line >> 12) * 40503) % TABLE;
  for (int probe = 1; probe < PROBES && *place != entry && *place >> 42 == own.stamp; probe++) {
    place++;
  }
  own.tally.lines += *place != entry;
  *place = entry;
}

#define HOOKS(bytes)                                                       \
  void __asan_load##bytes##_noabort(uintptr_t address) { touch(address); } \
  void __asan_store##bytes##_noabort(uintptr_t address) { touch(address); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) HOOKS(N)

void __asan_handle_no_return(void) {}

static void end_round(const acc_team *team) {
  const int64_t round = own.step * MOST_ROUNDS + acc_min(own.round++, MOST_ROUNDS - 1);
  tally *total = &tallies[round * threads + team->index];
  total->accesses += own.tally.accesses, total->lines += own.tally.lines;
  own.tally = (tally){0}, own.stamp += own.seen != NULL;
}

void __real_acc_wait(const acc_team *), __real_acc_meet(const acc_team *);

void __wrap_acc_wait(const acc_team *team) {
  end_round(team);
  __real_acc_wait(team);
}

void __wrap_acc_meet(const acc_team *team) {
  end_round(team);
  own.step = (own.step + 1) % steps, own.round = 0;
  __real_acc_meet(team);
}
