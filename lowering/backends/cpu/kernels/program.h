// What a generated program is made of: a function that hands its steps, in order, to `acc_step`.
//
// headers.py reads the structs here, so their declarations are kept plain.
#pragma once

#include "kernels.h"

// The entry points of the OpenMP runtime that torch has loaded. A second pool would fight it.
typedef struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  int (*thread_index)(void);
  int (*thread_count)(void);
} acc_openmp;

// What all calls with the same sizes have in common.
typedef struct {
  const acc_openmp *openmp;  // may be null, with one thread
  int64_t threads;
  const int64_t *sizes;  // the values of the dynamic sizes
  int64_t *offsets;      // of each slot in the arena, in bytes
  char *const *weights;
  double *seconds;   // if not null, it receives the time at the start and after each step
  int64_t patience;  // the milliseconds after which `acc_run` pauses, or 0 for never
} acc_call;

typedef struct acc_walk acc_walk;

// A call's `memory` is the address of its arena, then of each input, then of each output. The arena
// is aligned to 64 bytes, and starts with a flag for each check.
typedef struct {
  void (*measure)(const int64_t *sizes, int64_t *bytes, int *overflow);  // of each slot
  void (*place)(const int64_t *bytes, int64_t *offsets);
  void (*steps)(acc_walk *walk, const acc_call *call, char *const *memory);
  int64_t slots, tensors, checks;
  int64_t checked_by;  // if not 0, a call whose checks fail ends after this many steps
} acc_program;

extern const acc_program program;

// The kernel's scratch memory starts `scratch` bytes into the arena. Its operands have `bytes`.
void acc_step(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t scratch,
              int64_t bytes);

static inline int64_t acc_checked_add(int64_t a, int64_t b, int *overflow) {
  *overflow |= __builtin_add_overflow(a, b, &a);
  return a;
}

static inline int64_t acc_checked_mul(int64_t a, int64_t b, int *overflow) {
  *overflow |= __builtin_mul_overflow(a, b, &a);
  return a;
}

#pragma GCC visibility push(default)

// Fill in `call->offsets`. Returns the bytes of arena that the call needs, or -1 if they are too
// many to count.
int64_t acc_plan(const acc_call *call);

// Run the steps from number `first` on. Returns 0, or 1 more than the number of the first check
// that failed, or, if it has paused, minus the number of the step to go on from.
int acc_run(const acc_call *call, char *const *memory, int first);

#pragma GCC visibility pop
