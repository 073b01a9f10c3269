// Checking a call's tensors.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

#define MOST_BYTES ((int64_t)1 << 48)  // in a tensor, and the most that any size may be

static const struct {
  const char *name;
  int bytes;
} dtypes[] = {
    [MODEL_FLOAT32] = {"float32", 4}, [MODEL_BFLOAT16] = {"bfloat16", 2},
    [MODEL_FLOAT16] = {"float16", 2}, [MODEL_INT64] = {"int64", 8},
    [MODEL_INT32] = {"int32", 4},     [MODEL_INT16] = {"int16", 2},
    [MODEL_INT8] = {"int8", 1},       [MODEL_UINT8] = {"uint8", 1},
    [MODEL_BOOL] = {"bool", 1},
};

static int is_dtype(model_dtype dtype) { return dtype >= MODEL_FLOAT32 && dtype <= MODEL_BOOL; }

const model_port *model_input(int index) {
  return index >= 0 && index < MODEL_INPUTS ? &acc_described.ports[index] : NULL;
}

const model_port *model_output(int index) {
  return index >= 0 && index < MODEL_OUTPUTS ? &acc_described.ports[MODEL_INPUTS + index] : NULL;
}

size_t model_bytes(const model_tensor *tensor) {
  if (!tensor || !is_dtype(tensor->dtype) || tensor->rank < 0 || tensor->rank > MODEL_MAX_RANK) {
    return SIZE_MAX;
  }
  int64_t bytes = dtypes[tensor->dtype].bytes;
  int is_bad = 0, is_empty = 0;
  for (int dim = 0; dim < tensor->rank; dim++) {
    is_bad |= tensor->shape[dim] < 0;
    is_empty |= tensor->shape[dim] == 0;
    bytes = acc_checked_mul(bytes, acc_max(tensor->shape[dim], 1), &is_bad);
  }
  return is_bad || bytes > MOST_BYTES ? SIZE_MAX : is_empty ? 0 : (size_t)bytes;
}

typedef struct {
  char text[24 * MODEL_MAX_RANK];
} printed;

static printed print(const int64_t *shape, int rank) {
  printed list = {""};
  char *end = list.text;
  for (int dim = 0; dim < rank; dim++)
    end += sprintf(end, "%s%" PRId64, dim ? ", " : "", shape[dim]);
  return list;
}

static model_status check_kind(const model_tensor *tensor, const model_port *port) {
  if (tensor->dtype != port->dtype) {
    return acc_fail(MODEL_BAD_ARGUMENT, "%s has %s, and must have %s", port->name,
                    is_dtype(tensor->dtype) ? dtypes[tensor->dtype].name : "no dtype",
                    dtypes[port->dtype].name);
  }
  if (tensor->rank != port->rank) {
    return acc_fail(MODEL_FAILED_GUARD, "%s has rank %d, and must have the shape %s", port->name,
                    tensor->rank, port->dims);
  }
  if (model_bytes(tensor) == SIZE_MAX) {
    return acc_fail(MODEL_BAD_ARGUMENT, "%s has the shape [%s], which no memory has", port->name,
                    print(tensor->shape, tensor->rank).text);
  }
  return MODEL_OK;
}

static model_status check_shape(const model_tensor *tensor, const model_port *port,
                                const int64_t *shape, model_status otherwise) {
  if (!memcmp(tensor->shape, shape, port->rank * sizeof *shape)) return MODEL_OK;
  return acc_fail(otherwise, "%s has the shape [%s], and must have %s, which on this call is [%s]",
                  port->name, print(tensor->shape, port->rank).text, port->dims,
                  print(shape, port->rank).text);
}

static model_status bind(const model_tensor *inputs, const acc_binding *at, int64_t *size) {
  *size = acc_floordiv(inputs[at->input].shape[at->dim] - at->offset, at->scale);
  if (*size >= at->least && *size <= at->most) return MODEL_OK;
  const int is_small = *size < at->least;
  return acc_fail(MODEL_FAILED_GUARD,
                  "%s is %" PRId64 " in dim %d of %s, and must be at %s %" PRId64, at->name, *size,
                  at->dim, model_input(at->input)->name, is_small ? "least" : "most",
                  is_small ? at->least : at->most);
}

model_status acc_measure(const model_tensor *inputs, const acc_measures *m) {
  const acc_description *const d = &acc_described;
  model_status status = MODEL_OK;
  if (!inputs && MODEL_INPUTS > 0) return acc_fail(MODEL_BAD_ARGUMENT, "the inputs are null");
  for (int i = 0; !status && i < MODEL_INPUTS; i++) status = check_kind(&inputs[i], &d->ports[i]);
  for (int i = 0; !status && i < d->symbols; i++)
    status = bind(inputs, &d->bindings[i], &m->sizes[i]);
  if (status) return status;

  int overflow = 0;
  memset(m->shapes, 0, ACC_PORTS * sizeof *m->shapes);
  d->shapes(m->sizes, m->shapes, m->probe_bytes, &overflow);
  for (int i = 0; !status && i < MODEL_INPUTS; i++) {
    status = check_shape(&inputs[i], &d->ports[i], m->shapes[i], MODEL_FAILED_GUARD);
  }
  if (status) return status;
  const char *const failure = d->before(m->sizes, m->numbers);
  if (failure) return acc_fail(MODEL_FAILED_GUARD, "%s", failure);

  for (int i = MODEL_INPUTS; i < ACC_PORTS; i++) {
    model_tensor output = {NULL, d->ports[i].dtype, d->ports[i].rank};
    memcpy(output.shape, m->shapes[i], sizeof output.shape);
    overflow |= model_bytes(&output) == SIZE_MAX;
  }
  for (int i = 0; i < d->probes; i++) overflow |= m->probe_bytes[i] > MOST_BYTES;
  return overflow ? acc_fail(MODEL_NO_MEMORY, "the results of this call would fit in no memory")
                  : MODEL_OK;
}

model_status model_output_shapes(const model_tensor inputs[], model_tensor outputs[]) {
  if (!outputs) return acc_fail(MODEL_BAD_ARGUMENT, "the outputs are null");
  ACC_MEASURES(measures);
  const model_status status = acc_measure(inputs, &measures);
  for (int i = 0; !status && i < MODEL_OUTPUTS; i++) {
    outputs[i].dtype = model_output(i)->dtype;
    outputs[i].rank = model_output(i)->rank;
    memcpy(outputs[i].shape, measures.shapes[MODEL_INPUTS + i], sizeof outputs[i].shape);
  }
  return status;
}

model_status acc_check_memory(const model_tensor *inputs, const model_tensor *outputs,
                              const acc_measures *measures) {
  if (!outputs) return acc_fail(MODEL_BAD_ARGUMENT, "the outputs are null");
  const model_port *const ports = acc_described.ports;
  struct {
    uintptr_t begin, end;
  } spans[ACC_PORTS];
  for (int i = 0; i < ACC_PORTS; i++) {
    const int is_output = i >= MODEL_INPUTS;
    const model_tensor *tensor = is_output ? &outputs[i - MODEL_INPUTS] : &inputs[i];
    if (is_output && (check_kind(tensor, &ports[i]) ||
                      check_shape(tensor, &ports[i], measures->shapes[i], MODEL_BAD_ARGUMENT))) {
      return MODEL_BAD_ARGUMENT;
    }
    const uintptr_t begin = (uintptr_t)tensor->data, end = begin + model_bytes(tensor);
    spans[i].begin = begin, spans[i].end = end;
    if (begin == end) continue;
    if (!begin || begin % dtypes[tensor->dtype].bytes) {
      return acc_fail(MODEL_BAD_ARGUMENT, "the data of %s is %s", ports[i].name,
                      begin ? "not aligned to its elements" : "null");
    }
    const int twin = is_output ? i : acc_described.inputs[i].same_as;
    if (spans[twin].begin != begin || spans[twin].end != end) {
      return acc_fail(MODEL_FAILED_GUARD, "the model asks whether %s is %s, and it was when traced",
                      ports[i].name, ports[twin].name);
    }
    for (int other = 0; is_output && other < i; other++) {
      const uintptr_t low = spans[other].begin, high = spans[other].end;
      const int is_in_place = other == ports[i].feeds && low == begin && high == end;
      if (is_in_place || low == high || high <= begin || end <= low) continue;
      return acc_fail(MODEL_BAD_ARGUMENT, "the memory of %s overlaps that of %s", ports[i].name,
                      ports[other].name);
    }
  }
  return MODEL_OK;
}
