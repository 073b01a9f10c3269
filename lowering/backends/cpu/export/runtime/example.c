// Runs the model on inputs that are all 1, in the shapes of its sample, and prints the start of
// each output. Build it with CMake, or against the library as it came:
//
//   cc example.c libmodel.so -Wl,-rpath,'$ORIGIN' -o example && ./example model.weights
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void check(model_status status) {
  if (status == MODEL_OK) return;
  fprintf(stderr, "%s\n", model_error());
  exit(1);
}

static void allocate(model_tensor *tensor) {
  if ((tensor->data = calloc(1, model_bytes(tensor) + 1))) return;
  perror("calloc");
  exit(1);
}

static size_t count_of(const model_tensor *tensor) {
  size_t count = 1;
  for (int dim = 0; dim < tensor->rank; dim++) count *= (size_t)tensor->shape[dim];
  return count;
}

// Other dtypes stay 0.
static void fill(const model_tensor *tensor) {
  for (size_t i = 0; i < count_of(tensor); i++) {
    if (tensor->dtype == MODEL_FLOAT32) ((float *)tensor->data)[i] = 1;
    if (tensor->dtype == MODEL_INT64) ((int64_t *)tensor->data)[i] = 1;
    if (tensor->dtype == MODEL_BOOL) ((uint8_t *)tensor->data)[i] = 1;
  }
}

static void print(const char *name, const model_tensor *tensor) {
  printf("%s [", name);
  for (int dim = 0; dim < tensor->rank; dim++) {
    printf("%s%lld", dim ? ", " : "", (long long)tensor->shape[dim]);
  }
  printf("]");
  for (size_t i = 0; i < count_of(tensor) && i < 4; i++) {
    if (tensor->dtype == MODEL_FLOAT32) printf(" %g", ((float *)tensor->data)[i]);
    if (tensor->dtype == MODEL_INT64) printf(" %lld", (long long)((int64_t *)tensor->data)[i]);
  }
  printf("\n");
}

int main(int argc, char **argv) {
  model_handle *handle;
  check(model_open(argc > 1 ? argv[1] : "model.weights", 0, &handle));

  model_tensor inputs[MODEL_INPUTS + 1], outputs[MODEL_OUTPUTS];
  memset(inputs, 0, sizeof inputs);
  for (int i = 0; i < MODEL_INPUTS; i++) {
    const model_port *port = model_input(i);
    inputs[i].dtype = port->dtype;
    inputs[i].rank = port->rank;
    memcpy(inputs[i].shape, port->sample, sizeof port->sample);
    allocate(&inputs[i]);
    const void *state = model_initial_state(handle, i);
    if (state) {
      memcpy(inputs[i].data, state, model_bytes(&inputs[i]));
    } else {
      fill(&inputs[i]);
    }
  }

  check(model_output_shapes(inputs, outputs));
  for (int i = 0; i < MODEL_OUTPUTS; i++) allocate(&outputs[i]);
  check(model_run(handle, inputs, outputs));
  for (int i = 0; i < MODEL_OUTPUTS; i++) print(model_output(i)->name, &outputs[i]);

  for (int i = 0; i < MODEL_INPUTS; i++) free(inputs[i].data);
  for (int i = 0; i < MODEL_OUTPUTS; i++) free(outputs[i].data);
  model_close(handle);
  return 0;
}
