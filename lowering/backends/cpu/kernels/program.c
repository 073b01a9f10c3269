// Running a program: one parallel region, in which each step has as many threads as it can use.
#include "program.h"

#include <limits.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#define MOST_BYTES (INT64_MAX / 4)  // in all the slots, which leaves room for padding and scratch
#ifndef ACC_GRAIN
#define ACC_GRAIN 8192  // bytes of a step for each thread. Fewer cost less than handing them over
#endif
#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

typedef struct {
  const acc_call *call;
  char *const *memory;
  acc_member *members;
  int first;
  _Atomic int end;  // the step to pause before. The first thread sets it just before a meeting
  acc_gate gates[2];
} launch;

struct acc_walk {
  const acc_call *call;
  launch *launch;  // null while planning
  const acc_team *team;
  int64_t bytes;  // that the steps so far need
  int step, has_ended;
  int is_spread;     // whether other threads than the first have worked since the last meeting
  double *seconds;   // for the first thread only
  int64_t deadline;  // likewise
};

static int64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void note_time(acc_walk *walk) {
  if (!walk->seconds) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *walk->seconds++ = now.tv_sec + 1e-9 * now.tv_nsec;
}

// 1 more than the number of the first check that failed, or 0.
static int failure(char *const *memory) {
  for (int check = 0; check < program.checks; check++) {
    if (memory[0][check]) return check + 1;
  }
  return 0;
}

static int threads_for(int64_t bytes, int64_t most) {
  return acc_max(acc_min(bytes / ACC_GRAIN, most), 1);
}

// Returns whether the call goes on to that step.
static int meet_before(acc_walk *walk, int step) {
  launch *l = walk->launch;
  if (walk->deadline && milliseconds() >= walk->deadline) {
    atomic_store_explicit(&l->end, step, memory_order_relaxed);
  }
  acc_meet(walk->team);
  note_time(walk);
  return step < atomic_load_explicit(&l->end, memory_order_relaxed) &&
         !(step == program.checked_by && failure(l->memory));
}

void acc_step(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t scratch,
              int64_t bytes) {
  launch *l = walk->launch;
  if (!l) {
    const int threads = threads_for(bytes, walk->call->threads);
    const int64_t floats = kernel->scratch ? kernel->scratch(job, threads) : 0;
    walk->bytes = acc_max(walk->bytes, scratch + floats * (int64_t)sizeof(float));
    return;
  }
  const int step = walk->step++;
  if (step < l->first || walk->has_ended) return;
  acc_team team = *walk->team;
  team.count = threads_for(bytes, team.count);
  // The first thread goes from one small step to the next with no meeting.
  const int is_alone = walk->team->count > 1 && team.count == 1 && !walk->is_spread;
  if (step == l->first) {
    walk->has_ended = step && step == program.checked_by && failure(l->memory);
  } else if (!is_alone || step == program.checked_by || l->call->seconds) {
    walk->has_ended = !meet_before(walk, step);
  }
  walk->is_spread = team.count > 1;
  if (team.index < team.count && !walk->has_ended) {
    kernel->run(&team, job, (float *)(l->memory[0] + scratch));
  }
}

int64_t acc_plan(const acc_call *call) {
  int64_t bytes[program.slots + 1], total = 0;
  int overflow = 0;
  program.measure(call->sizes, bytes, &overflow);
  for (int64_t slot = 0; slot < program.slots; slot++) {
    total = acc_checked_add(total, bytes[slot], &overflow);
    overflow |= bytes[slot] < 0;
  }
  if (overflow || total > MOST_BYTES) return -1;

  program.place(bytes, call->offsets);
  acc_walk walk = {.call = call, .bytes = program.checks};
  for (int64_t slot = 0; slot < program.slots; slot++) {
    walk.bytes = acc_max(walk.bytes, call->offsets[slot] + bytes[slot]);
  }
  char *unread[1 + program.tensors];  // but not null, which a job takes for an absent operand
  for (int64_t at = 0; at <= program.tensors; at++) unread[at] = (char *)64;
  program.steps(&walk, call, unread);
  return walk.bytes;
}

static void run_as(launch *l, const acc_team *team) {
  acc_walk walk = {.call = l->call, .launch = l, .team = team};
  if (team->index == 0) {
    walk.seconds = l->call->seconds;
    walk.deadline = l->call->patience ? milliseconds() + l->call->patience : 0;
  }
  note_time(&walk);
  program.steps(&walk, l->call, l->memory);
  if (!walk.step) return;
  acc_meet(team);  // OpenMP's own barrier spins for longer before it sleeps
  note_time(&walk);
}

static void run_member(void *data) {
  launch *l = data;
  const acc_openmp *openmp = l->call->openmp;
  // The runtime may grant fewer threads than were asked for.
  run_as(l, &(acc_team){openmp->thread_index(), openmp->thread_count(), l->members, l->gates});
}

int acc_run(const acc_call *call, char *const *memory, int first) {
  acc_member members[call->threads];
  memset(members, 0, sizeof members);
  launch l = {.call = call, .memory = memory, .members = members, .first = first, .end = INT_MAX};
  if (call->threads > 1) {
    call->openmp->parallel(run_member, &l, call->threads, 0);
  } else {
    run_as(&l, &(acc_team){0, 1});
  }
  return l.end != INT_MAX ? -l.end : failure(memory);
}

static void run_loop(const acc_team *team, const void *data, float *scratch) {
  const acc_loop_job *job = data;
  job->run(team, job->sizes, job->buffers);
}

const acc_kernel acc_loop = {run_loop};
