// The threads and the working memory of one call at a time.
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "runtime.h"

#define HUGE_PAGE (2 << 20)
#define STACK_BYTES (8 << 20)     // glibc's default. musl's is too small
#define NANOSECONDS_AWAKE 200000  // after a call, so that the next of a series finds them running

typedef struct {
  acc_crew *crew;
  int index;
  pthread_t thread;
  sem_t start;
} worker;

struct acc_crew {
  pid_t process;
  char *pages;
  int64_t mapped, room;  // of the pages, and of the arena in them
  void (*body)(void *);  // null when it is time to stop
  void *data;
  int team;
  _Atomic int busy;
  int workers;
  worker worker[];
};

static _Thread_local acc_crew *own_crew;
static _Thread_local int own_index;

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void await(sem_t *start) {
  for (const int64_t bedtime = nanoseconds() + NANOSECONDS_AWAKE; nanoseconds() < bedtime;) {
    if (!sem_trywait(start)) return;
    sched_yield();
  }
  while (sem_wait(start)) continue;
}

static void *work(void *data) {
  worker *const self = data;
  acc_crew *const crew = own_crew = self->crew;
  own_index = self->index;
  for (await(&self->start); crew->body; await(&self->start)) {
    crew->body(crew->data);
    atomic_fetch_sub(&crew->busy, 1);
  }
  return NULL;
}

acc_crew *acc_crew_start(int threads) {
  acc_crew *crew = calloc(1, sizeof *crew + (threads - 1) * sizeof(worker));
  if (!crew) return NULL;
  crew->process = getpid();
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; crew->workers < threads - 1; crew->workers++) {
    worker *const each = &crew->worker[crew->workers];
    each->crew = crew, each->index = 1 + crew->workers;
    sem_init(&each->start, 0, 0);
    if (pthread_create(&each->thread, &attributes, work, each)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  if (crew->workers == threads - 1) return crew;
  acc_crew_stop(crew);
  return NULL;
}

int acc_crew_is_here(const acc_crew *crew) { return crew->process == getpid(); }

void acc_crew_stop(acc_crew *crew) {
  crew->body = NULL;
  for (int i = 0; i < crew->workers && acc_crew_is_here(crew); i++) {
    sem_post(&crew->worker[i].start);
    pthread_join(crew->worker[i].thread, NULL);
    sem_destroy(&crew->worker[i].start);
  }
  if (crew->pages) munmap(crew->pages, crew->mapped);
  free(crew);
}

// Huge pages spare a large arena most of its TLB misses.
char *acc_crew_arena(acc_crew *crew, int64_t bytes) {
  if (!crew->pages || bytes > crew->room) {
    if (crew->pages) munmap(crew->pages, crew->mapped);
    crew->room = acc_round_up(bytes, HUGE_PAGE);
    crew->mapped = crew->room + HUGE_PAGE;
    crew->pages =
        mmap(NULL, crew->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (crew->pages == MAP_FAILED) return crew->pages = NULL;
    if (bytes >= HUGE_PAGE / 2) madvise(crew->pages, crew->mapped, MADV_HUGEPAGE);
  }
  return crew->pages + -(uintptr_t)crew->pages % HUGE_PAGE;
}

static void parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags) {
  acc_crew *const crew = own_crew;
  crew->body = body, crew->data = data, crew->team = threads, crew->busy = threads - 1;
  for (unsigned i = 0; i + 1 < threads; i++) sem_post(&crew->worker[i].start);
  body(data);
  while (crew->busy) sched_yield();  // they have passed the last barrier too
}

static int thread_index(void) { return own_index; }
static int thread_count(void) { return own_crew->team; }

int acc_crew_run(acc_crew *crew, acc_call *call, char *const *memory) {
  static const acc_openmp pool = {parallel, thread_index, thread_count};
  own_crew = crew;
  call->openmp = &pool;
  return acc_run(call, memory, 0);
}

void acc_crew_share(acc_crew *crew, void (*body)(void *), void *data) {
  own_crew = crew;
  parallel(body, data, 1 + crew->workers, 0);
}
