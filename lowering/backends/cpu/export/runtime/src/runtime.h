// The parts of the runtime.
#pragma once

#include "../kernels/program.h"
#include "description.h"

// errors.c

// Set this thread's message, and return `status`.
__attribute__((format(printf, 2, 3))) model_status acc_fail(model_status status, const char *format,
                                                            ...);

// processor.c

model_status acc_check_processor(void);

// tensors.c

enum { ACC_PORTS = MODEL_INPUTS + MODEL_OUTPUTS };

// What follows from the shapes of a call's inputs. The caller supplies the arrays.
typedef struct {
  int64_t *sizes;
  acc_shape *shapes;  // of each port
  acc_number *numbers;
  int64_t *probe_bytes;
} acc_measures;

#define ACC_MEASURES(name)                                                                  \
  int64_t name##_sizes[acc_described.symbols + 1], name##_probes[acc_described.probes + 1]; \
  acc_number name##_numbers[acc_described.numbers + 1];                                     \
  acc_shape name##_shapes[ACC_PORTS];                                                       \
  const acc_measures name = {name##_sizes, name##_shapes, name##_numbers, name##_probes}

// Check the inputs' dtypes and shapes, and every guard on sizes.
model_status acc_measure(const model_tensor *inputs, const acc_measures *measures);

// Check the outputs' dtypes and shapes, and where all the tensors lie.
model_status acc_check_memory(const model_tensor *inputs, const model_tensor *outputs,
                              const acc_measures *measures);

// crew.c

// The threads and the working memory of one call at a time.
typedef struct acc_crew acc_crew;

// Null if the system has no more threads or memory.
acc_crew *acc_crew_start(int threads);
void acc_crew_stop(acc_crew *crew);

// False in a forked child, which has none of its threads.
int acc_crew_is_here(const acc_crew *crew);

// At least this many bytes, aligned to a page, or null. What it gave before is lost.
char *acc_crew_arena(acc_crew *crew, int64_t bytes);

// `acc_run`, on these threads.
int acc_crew_run(acc_crew *crew, acc_call *call, char *const *memory);

// Run `body` on each of its threads.
void acc_crew_share(acc_crew *crew, void (*body)(void *), void *data);

// weights.c

// The crew computes the checksum.
model_status acc_map_weights(const char *path, acc_crew *crew, char **mapped);
