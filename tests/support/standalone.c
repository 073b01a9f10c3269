// Runs a generated program with no Python, so that it can run under sanitizers and emulators.
//
// Every weight, tensor and scratch area is an allocation of its own, of its exact size. Standard
// input has a count of weights and of tensors, then each one's length and bytes. The tensors are
// written to standard output afterwards.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "program.c"

#define THREADS 3

char *slots[4096];
static float *_Atomic own_scratch;
static _Thread_local int thread_index;

void checked_step(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t offset) {
  if (!walk->team) return;
  if (walk->team->index == 0) {
    free(own_scratch);
    own_scratch = malloc(kernel->scratch ? kernel->scratch(job, THREADS) * sizeof(float) : 0);
  }
  acc_wait(walk->team);
  kernel->run(walk->team, job, own_scratch);
  acc_wait(walk->team);
}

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
  pthread_t threads[THREADS];
  member members[THREADS];
  for (int i = 0; i < THREADS; i++) {
    members[i] = (member){body, data, i};
    pthread_create(&threads[i], NULL, start, &members[i]);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static int index_of_thread(void) { return thread_index; }
static int count_of_threads(void) { return THREADS; }

static int64_t read_number(void) {
  int64_t number;
  if (fread(&number, sizeof number, 1, stdin) != 1) abort();
  return number;
}

static char *read_bytes(int64_t *length) {
  char *bytes = malloc(*length = read_number());
  if (fread(bytes, 1, *length, stdin) != *length) abort();
  return bytes;
}

int main(void) {
  static char *weights[4096], checks[4096];
  static int64_t lengths[4096], offsets[4096];
  const int64_t weight_count = read_number(), tensor_count = read_number();
  acc_call *call = malloc(sizeof *call + tensor_count * sizeof(char *));
  const acc_openmp openmp = {parallel, index_of_thread, count_of_threads};
  *call = (acc_call){&openmp, THREADS, .offsets = offsets, .weights = weights, .arena = checks};
  for (int i = 0; i < weight_count; i++) weights[i] = read_bytes(&lengths[i]);
  for (int i = 0; i < tensor_count; i++) call->tensors[i] = read_bytes(&lengths[i]);
  acc_plan(&program, call);
  const int64_t status = acc_run(&program, call);
  for (int i = 0; i < tensor_count; i++) fwrite(call->tensors[i], 1, lengths[i], stdout);
  return status;
}
