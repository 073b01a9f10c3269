// Running a program: one parallel region, in which the team finishes a step before the next.
#include "program.h"

#include <time.h>

#include "gemm.h"

struct acc_walk {
  const acc_call *call;
  const acc_team *team;  // null while planning
  int64_t bytes;         // that the steps so far need
  double *seconds;
};

static void note_time(acc_walk *walk) {
  if (!walk->seconds) return;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *walk->seconds++ = now.tv_sec + 1e-9 * now.tv_nsec;
}

void acc_step(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t scratch) {
  if (walk->team) {
    kernel->run(walk->team, job, (float *)(walk->call->arena + scratch));
    acc_wait(walk->team);
    note_time(walk);
  } else if (kernel->scratch) {
    const int64_t floats = kernel->scratch(job, walk->call->threads);
    walk->bytes = acc_max(walk->bytes, scratch + floats * (int64_t)sizeof(float));
  }
}

int64_t acc_plan(const acc_program *program, const acc_call *call) {
  acc_walk walk = {call, .bytes = program->place(call->sizes, call->offsets)};
  program->steps(&walk, call);
  return walk.bytes;
}

typedef struct {
  const acc_program *program;
  const acc_call *call;
  acc_member *members;
  _Alignas(64) _Atomic int64_t arrivals;
} launch;

static void run_as(const launch *l, const acc_team *team) {
  acc_walk walk = {l->call, team, .seconds = team->index == 0 ? l->call->seconds : NULL};
  note_time(&walk);
  l->program->steps(&walk, l->call);
}

static void run_member(void *data) {
  launch *l = data;
  const acc_openmp *openmp = l->call->openmp;
  // The runtime may grant fewer threads than were asked for.
  run_as(l, &(acc_team){openmp->thread_index(), openmp->thread_count(), l->members, &l->arrivals});
}

int64_t acc_run(const acc_program *program, const acc_call *call) {
  acc_member members[call->threads];
  memset(members, 0, sizeof members);
  launch l = {program, call, members};
  if (call->threads > 1) {
    call->openmp->parallel(run_member, &l, call->threads, 0);
  } else {
    run_as(&l, &(acc_team){0, 1});
  }
  for (int64_t check = 0; check < program->checks; check++) {
    if (call->arena[check]) return check + 1;
  }
  return 0;
}

static void run_loop(const acc_team *team, const void *data, float *scratch) {
  const acc_loop_job *job = data;
  job->run(team, job->sizes, job->buffers);
}

const acc_kernel acc_loop = {run_loop};

int acc_lanes(void) { return LANES; }
int acc_panel_vectors(void) { return TILE_VECTORS; }
