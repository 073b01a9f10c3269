// Starting the threads of a call.
#include "kernels.h"
#include "vec.h"

typedef struct {
  void (*program)(const acc_team *, const acc_call *);
  const acc_call *call;
  const acc_openmp *openmp;
} job;

static void run_member(void *data) {
  const job *work = data;
  const acc_openmp *openmp = work->openmp;
  // The runtime may grant fewer threads than were asked for.
  const acc_team team = {openmp->thread_index(), openmp->thread_count(), openmp->barrier};
  work->program(&team, work->call);
}

void acc_launch(void (*program)(const acc_team *, const acc_call *), const acc_call *call,
                int threads, const acc_openmp *openmp) {
  if (threads > 1) {
    openmp->parallel(run_member, &(job){program, call, openmp}, threads, 0);
  } else {
    program(&(acc_team){0, 1, NULL}, call);
  }
}

int acc_lanes(void) { return LANES; }
int acc_panel(void) { return PANEL; }
