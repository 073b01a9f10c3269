// An open model, and a call to it.
#define _GNU_SOURCE
#include <inttypes.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

#define MOST_IDLE 64             // crews
#define WORTH_THREADS (1 << 15)  // bytes that a call touches; a smaller one ends before one wakes

struct model_handle {
  char *file;
  int threads;
  acc_crew *_Atomic idle[MOST_IDLE];  // with no lock, which a fork could leave held
  char *weights[];
};

static int processors(void) {
  cpu_set_t usable;
  const int is_known = !sched_getaffinity(0, sizeof usable, &usable);
  return acc_min(is_known ? CPU_COUNT(&usable) : sysconf(_SC_NPROCESSORS_ONLN), MODEL_MAX_THREADS);
}

static model_status no_threads(const model_handle *handle) {
  return acc_fail(MODEL_NO_MEMORY, "cannot start %d threads", handle->threads);
}

model_status model_open(const char *weights, int threads, model_handle **result) {
  if (result) *result = NULL;
  if (!weights || !result) return acc_fail(MODEL_BAD_ARGUMENT, "the path or the handle is null");
  if (threads < 0 || threads > MODEL_MAX_THREADS) {
    return acc_fail(MODEL_BAD_ARGUMENT, "threads is %d, and must be from 0 to %d", threads,
                    MODEL_MAX_THREADS);
  }
  model_status status = acc_check_processor();
  if (status) return status;
  model_handle *handle = calloc(1, sizeof *handle + acc_described.weights * sizeof(char *));
  if (!handle) return acc_fail(MODEL_NO_MEMORY, "there is no memory for a handle");
  handle->threads = threads ? threads : processors();
  acc_crew *const crew = acc_crew_start(handle->threads);
  handle->idle[0] = crew;
  status = crew ? acc_map_weights(weights, crew, &handle->file) : no_threads(handle);
  if (status) {
    model_close(handle);
    return status;
  }
  for (int i = 0; i < acc_described.weights; i++) {
    handle->weights[i] = handle->file + acc_described.offsets[i];
  }
  *result = handle;
  return MODEL_OK;
}

void model_close(model_handle *handle) {
  if (!handle) return;
  for (int i = 0; i < MOST_IDLE; i++) {
    if (handle->idle[i]) acc_crew_stop(handle->idle[i]);
  }
  if (handle->file) munmap(handle->file, acc_described.file.length);
  free(handle);
}

const void *model_initial_state(const model_handle *handle, int input) {
  const int64_t offset = handle && model_input(input) ? acc_described.inputs[input].initial : 0;
  return offset ? handle->file + offset : NULL;
}

static acc_crew *borrow(model_handle *handle) {
  for (int i = 0; i < MOST_IDLE; i++) {
    acc_crew *crew = handle->idle[i] ? atomic_exchange(&handle->idle[i], NULL) : NULL;
    if (crew && acc_crew_is_here(crew)) return crew;
    if (crew) acc_crew_stop(crew);
  }
  return acc_crew_start(handle->threads);
}

static void give_back(model_handle *handle, acc_crew *crew) {
  for (int i = 0; i < MOST_IDLE && crew; i++) crew = atomic_exchange(&handle->idle[i], crew);
  if (crew) acc_crew_stop(crew);
}

// The arena that the call needs, or -1. It sets the number of threads.
static int64_t plan(const model_handle *handle, acc_call *call, const model_tensor *inputs,
                    const model_tensor *outputs) {
  int64_t touched = acc_described.file.length;
  for (int i = 0; i < MODEL_INPUTS; i++) touched += model_bytes(&inputs[i]);
  for (int i = 0; i < MODEL_OUTPUTS; i++) touched += model_bytes(&outputs[i]);
  if (touched < WORTH_THREADS) {
    call->threads = 1;
    const int64_t bytes = acc_plan(call);
    if (bytes < WORTH_THREADS - touched) return bytes;
  }
  call->threads = handle->threads;
  return acc_plan(call);
}

// Whether an output must wait in the arena, because the program reads the input in its memory.
static int is_staged(const model_tensor *inputs, const model_tensor *outputs, int output) {
  const int input = model_output(output)->feeds;
  return input >= 0 && !acc_described.in_place[output] &&
         outputs[output].data == inputs[input].data;
}

static void copy(void *to, const void *from, size_t bytes) {
  if (bytes && to != from) memcpy(to, from, bytes);
}

static model_status run(const model_handle *handle, acc_crew *crew, const model_tensor *inputs,
                        const model_tensor *outputs, const acc_measures *measures) {
  const acc_description *const d = &acc_described;
  int64_t offsets[program.slots + 1];
  acc_call call = {.sizes = measures->sizes, .offsets = offsets, .weights = handle->weights};
  int64_t bytes = plan(handle, &call, inputs, outputs);
  if (bytes < 0) return acc_fail(MODEL_NO_MEMORY, "this call would fit in no memory");

  int64_t places[MODEL_OUTPUTS + d->probes];  // above the program's own part of the arena
  for (int i = 0; i < MODEL_OUTPUTS + d->probes; i++) {
    bytes = places[i] = acc_round_up(bytes, 64);
    if (i >= MODEL_OUTPUTS) bytes += measures->probe_bytes[i - MODEL_OUTPUTS];
    if (i < MODEL_OUTPUTS && is_staged(inputs, outputs, i)) bytes += model_bytes(&outputs[i]);
  }
  char *const arena = acc_crew_arena(crew, bytes);
  if (!arena) {
    return acc_fail(MODEL_NO_MEMORY, "this call needs %" PRId64 " bytes, which there are not",
                    bytes);
  }

  // Only an empty tensor has no address, but a kernel would take that for an absent one.
  char *memory[1 + program.tensors], **const given = memory + 1;
  char **const results = given + MODEL_INPUTS + d->numbers;
  memory[0] = arena;
  for (int i = 0; i < MODEL_INPUTS; i++) given[i] = inputs[i].data ? inputs[i].data : arena;
  for (int i = 0; i < d->numbers; i++) given[MODEL_INPUTS + i] = (char *)&measures->numbers[i];
  for (int i = 0; i < MODEL_OUTPUTS + d->probes; i++) {
    const int is_own = i < MODEL_OUTPUTS && outputs[i].data && !is_staged(inputs, outputs, i);
    results[i] = is_own ? outputs[i].data : arena + places[i];
    if (i < MODEL_OUTPUTS && d->in_place[i]) {
      char **const home = &given[model_output(i)->feeds];
      copy(results[i], *home, model_bytes(&outputs[i]));
      *home = results[i];
    }
  }

  const int fault = acc_crew_run(crew, &call, memory);
  const char *const failure = d->after(measures->sizes, results + MODEL_OUTPUTS);
  if (failure) return acc_fail(MODEL_FAILED_GUARD, "%s", failure);
  if (fault) return acc_fail(MODEL_FAULT, "%s", d->faults[fault - 1]);
  for (int i = 0; i < MODEL_OUTPUTS; i++)
    copy(outputs[i].data, results[i], model_bytes(&outputs[i]));
  return MODEL_OK;
}

model_status model_run(model_handle *handle, const model_tensor inputs[],
                       const model_tensor outputs[]) {
  if (!handle) return acc_fail(MODEL_BAD_ARGUMENT, "the handle is null");
  ACC_MEASURES(measures);
  model_status status = acc_measure(inputs, &measures);
  if (status || (status = acc_check_memory(inputs, outputs, &measures))) return status;
  acc_crew *crew = borrow(handle);
  if (!crew) return no_threads(handle);
  status = run(handle, crew, inputs, outputs, &measures);
  give_back(handle, crew);
  return status;
}
