// Runs a generated program with no Python, so that it can run under sanitizers and emulators.
//
// Standard input is a series of blocks, each after its length: the number of threads, the sizes,
// and then the weights and the tensors. The tensors are written to standard output afterwards. Each
// is an allocation of its own, of its exact size. If APART is defined, so is each slot of the arena
// and each kernel's scratch. standalone.py defines WEIGHTS, OPENMP and CALL.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define ACC_GRAIN 64  // so that small cases have teams of every size
#include "program.c"

static int64_t threads;
static _Thread_local int thread_index;

#ifdef APART
static float *_Atomic own_scratch;

void step_apart(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t offset,
                int64_t bytes) {
  if (!walk->launch) return;
  if (walk->team->index == 0) {
    free(own_scratch);
    const int64_t floats = kernel->scratch ? kernel->scratch(job, threads) : 0;
    void *fresh;
    if (posix_memalign(&fresh, 64, floats * sizeof(float))) abort();
    own_scratch = fresh;
  }
  acc_meet(walk->team);
  kernel->run(walk->team, job, own_scratch);
  acc_meet(walk->team);
}

static char *arena_for(const acc_call *call) {
  char *checks = malloc(program.checks);
  int64_t bytes[program.slots + 1];
  program.measure(call->sizes, bytes, &(int){0});
  for (int slot = 0; slot < program.slots; slot++) {
    call->offsets[slot] = (intptr_t)malloc(bytes[slot]) - (intptr_t)checks;
  }
  return checks;
}
#else
static char *arena_for(const acc_call *call) {
  return aligned_alloc(64, acc_round_up(acc_plan(call), 64));
}
#endif

typedef struct {
  void (*body)(void *);
  void *data;
  int index;
} member;

static void *start(void *data) {
  const member *m = data;
  thread_index = m->index;
  m->body(m->data);
  return NULL;
}

static void parallel(void (*body)(void *), void *data, unsigned count, unsigned flags) {
  pthread_t handles[count];
  member members[count];
  for (int i = 0; i < count; i++) {
    members[i] = (member){body, data, i};
    if (pthread_create(&handles[i], NULL, start, &members[i])) abort();
  }
  for (int i = 0; i < count; i++) pthread_join(handles[i], NULL);
}

static int index_of_thread(void) { return thread_index; }
static int count_of_threads(void) { return threads; }

static void *read_block(int64_t *length) {
  if (fread(length, sizeof *length, 1, stdin) != 1) abort();
  char *bytes = malloc(*length);
  if (fread(bytes, 1, *length, stdin) != *length) abort();
  return bytes;
}

int main(void) {
  char *weights[WEIGHTS + 1], *memory[1 + program.tensors];
  int64_t unused, lengths[1 + program.tensors], offsets[program.slots + 1];
  threads = *(int64_t *)read_block(&unused);
  const int64_t *sizes = read_block(&unused);
  for (int i = 0; i < WEIGHTS; i++) weights[i] = read_block(&unused);
  for (int i = 1; i <= program.tensors; i++) memory[i] = read_block(&lengths[i]);

  const acc_openmp openmp = OPENMP;
  const acc_call call = CALL;
  memory[0] = arena_for(&call);
  int status = 0;
  do status = acc_run(&call, memory, -status);
  while (status < 0);
  for (int i = 1; i <= program.tensors; i++) fwrite(memory[i], 1, lengths[i], stdout);
  return status;
}
