// Waiting for the team, and sharing work within it.
#include "team.h"

#include <stdatomic.h>

#include "gate.h"

#define NEIGHBOURS 3
#ifndef WORTH_SHARING
#define WORTH_SHARING 2e6f  // multiply-adds a thread, which is some 20 us on Zen 5
#endif

static _Atomic int64_t *taken_from(const acc_team *team, int owner) {
  const acc_member *own = &team->members[team->index];
  return &team->members[owner].taken[own->meetings % 2][own->rounds % 2];
}

// Others may still be taking from this round's counter, but are done with the next one.
void acc_wait(const acc_team *team) {
  if (team->count == 1) return;
  team->members[team->index].rounds++;
  atomic_store_explicit(taken_from(team, team->index), 0, memory_order_relaxed);
  pass(team, ACC_INSIDE);
}

void acc_meet(const acc_team *team) {
  if (team->count == 1) return;
  acc_member *own = &team->members[team->index];
  own->meetings++, own->rounds = 0;
  atomic_store_explicit(taken_from(team, team->index), 0, memory_order_relaxed);
  pass(team, ACC_BETWEEN);
}

acc_queue acc_queue_of(const acc_team *team, int64_t total, float work) {
  const int is_shared = team->count > 1 && work >= WORTH_SHARING * team->count;
  const int others = acc_min(team->count - 1, NEIGHBOURS);
  return (acc_queue){team, total, team->index, others, acc_share(team, total), is_shared};
}

int64_t acc_take(acc_queue *q) {
  if (!q->is_shared) return q->share.begin < q->share.end ? q->share.begin++ : -1;
  const acc_team *team = q->team;
  for (;;) {
    _Atomic int64_t *taken = taken_from(team, q->owner);
    const int64_t item = q->share.begin + atomic_fetch_add_explicit(taken, 1, memory_order_relaxed);
    if (item < q->share.end) return item;
    if (q->owners_left-- <= 0) return -1;
    q->owner = (q->owner + 1) % team->count;
    q->share = acc_part((acc_range){0, q->total}, team->count, q->owner);
  }
}
