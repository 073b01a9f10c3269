// The barrier of team.c.
//
// Threads arrive in groups, so that no cache line takes more than a few additions. They then spin,
// yield, and at last sleep, since the thread that they wait for may be waiting for their core.
#pragma once

#include <limits.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#include "team.h"

#define GROUP 8      // threads, as many as share a level 3 cache on Zen
#define SPINS 1000   // some 20 us
#define YIELDS 1000  // under a millisecond on an idle core, beside which waking costs little

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
}

#if defined(__linux__)
static void sleep_at(acc_gate *gate, unsigned openings) {
  syscall(SYS_futex, &gate->openings, FUTEX_WAIT_PRIVATE, openings, NULL);
}
static void wake(acc_gate *gate) {
  syscall(SYS_futex, &gate->openings, FUTEX_WAKE_PRIVATE, INT_MAX);
}
#else
static void sleep_at(acc_gate *gate, unsigned openings) { usleep(50); }
static void wake(acc_gate *gate) {}
#endif

// The last to arrive clears the count for the next time.
static int is_last(_Atomic int *arrived, int count) {
  if (atomic_fetch_add_explicit(arrived, 1, memory_order_acq_rel) + 1 < count) return 0;
  atomic_store_explicit(arrived, 0, memory_order_relaxed);
  return 1;
}

static int is_last_of_all(const acc_team *team, int which) {
  _Atomic int *arrived = &team->gates[which].arrived;
  if (team->count <= GROUP) return is_last(arrived, team->count);
  const int first = team->index / GROUP * GROUP;
  return is_last(&team->members[first].arrived[which], acc_min(GROUP, team->count - first)) &&
         is_last(arrived, acc_ceildiv(team->count, GROUP));
}

static void pass(const acc_team *team, int which) {
  acc_gate *gate = &team->gates[which];
  const unsigned before = atomic_load_explicit(&gate->openings, memory_order_relaxed);
  if (is_last_of_all(team, which)) {
    gate->openings = before + 1;
    if (gate->sleepers) wake(gate);
    return;
  }
  for (int tries = 0; atomic_load_explicit(&gate->openings, memory_order_acquire) == before;) {
    if (tries < SPINS + YIELDS) {
      tries++ < SPINS ? relax() : (void)sched_yield();
    } else {
      gate->sleepers++;
      sleep_at(gate, before);
      gate->sleepers--;
    }
  }
}
