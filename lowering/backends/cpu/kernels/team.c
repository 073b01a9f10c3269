// Waiting for the team, and sharing work within it.
#include "team.h"

#include <sched.h>
#include <stdatomic.h>

#define SPINS 1000  // before giving up the core, to a thread of the team that may be waiting for it
#define NEIGHBOURS 3
#define WORTH_SHARING 2e6f  // multiply-adds a thread, which is some 20 us on Zen 5

void acc_wait(const acc_team *team) {
  if (team->count == 1) return;
  acc_member *own = &team->members[team->index];
  const int64_t round = ++own->round;
  atomic_store_explicit(&own->taken[round % 2], 0, memory_order_relaxed);
  _Atomic int64_t *arrivals = &team->arrivals[round % 2];
  const int64_t all = (round + 1) / 2 * team->count;
  atomic_fetch_add(arrivals, 1);
  for (int spins = 0; atomic_load_explicit(arrivals, memory_order_acquire) < all;) {
    if (spins < SPINS) {
      spins++;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    } else {
      sched_yield();
    }
  }
}

acc_queue acc_queue_of(const acc_team *team, int64_t total, float work) {
  const int is_shared = team->count > 1 && work >= WORTH_SHARING * team->count;
  const int others = acc_min(team->count - 1, NEIGHBOURS);
  return (acc_queue){team, total, team->index, others, acc_share(team, total), is_shared};
}

int64_t acc_take(acc_queue *q) {
  if (!q->is_shared) return q->share.begin < q->share.end ? q->share.begin++ : -1;
  const acc_team *team = q->team;
  const int parity = team->members[team->index].round % 2;
  for (;;) {
    _Atomic int64_t *taken = &team->members[q->owner].taken[parity];
    const int64_t item = q->share.begin + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
    if (item < q->share.end) return item;
    if (q->owners_left-- <= 0) return -1;
    q->owner = (q->owner + 1) % team->count;
    q->share = acc_part((acc_range){0, q->total}, team->count, q->owner);
  }
}
