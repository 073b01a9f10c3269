// What a generated program is made of: a function that hands its steps, in order, to `acc_step`.
#pragma once

#include "kernels.h"

// The entry points of the OpenMP runtime that torch has loaded. A second pool would fight it.
typedef struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  int (*thread_index)(void);
  int (*thread_count)(void);
} acc_openmp;

// native.py fills this in. Every field is 8 bytes.
typedef struct {
  const acc_openmp *openmp;
  int64_t threads;
  const int64_t *sizes;  // the values of the dynamic sizes
  int64_t *offsets;      // of each tensor in the arena, in bytes
  char *const *weights;
  char *arena;      // aligned to 64 bytes; it starts with a flag for each check
  double *seconds;  // if not null, it receives the time at the start and after each step
  char *tensors[];  // the inputs, then the outputs
} acc_call;

typedef struct acc_walk acc_walk;

typedef struct {
  int64_t (*place)(const int64_t *sizes, int64_t *offsets);  // returns the end of the last tensor
  void (*steps)(acc_walk *walk, const acc_call *call);
  int64_t checks;
} acc_program;

// The kernel's scratch memory starts `scratch` bytes into the arena.
void acc_step(acc_walk *walk, const acc_kernel *kernel, const void *job, int64_t scratch);

#pragma GCC visibility push(default)

extern const acc_program program;

// Fill in `call->offsets`, and return the bytes of arena that a call with these sizes needs.
int64_t acc_plan(const acc_program *program, const acc_call *call);

// Returns 0, or 1 more than the number of the first check that failed.
int64_t acc_run(const acc_program *program, const acc_call *call);

// The floats in a vector, and the most vectors in a panel of packed weights.
int acc_lanes(void);
int acc_panel_vectors(void);

#pragma GCC visibility pop
