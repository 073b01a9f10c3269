// What interface.c says about the model.
#pragma once

#include "../../model.h"

typedef int64_t acc_shape[MODEL_MAX_RANK];
typedef int64_t __attribute__((may_alias)) acc_number;  // the memory of a tensor of one element

// A dynamic size: that dim of that input is scale * size + offset.
typedef struct {
  const char *name;
  int input, dim;
  int64_t scale, offset, least, most;
} acc_binding;

typedef struct {
  int same_as;      // the first input that was this very tensor in the sample, if the model asked
  int64_t initial;  // where its initial value is in the weights file, or 0
} acc_input;

typedef struct {
  int64_t length;
  const char *fingerprint;
  uint64_t sum, sum_of_sums;  // of the 32-bit words after the header
} acc_file;

// The program takes the inputs, then the numbers. It gives the outputs, then the probes, which are
// the tensors that guards read.
typedef struct {
  const char *target;
  const char *const *features;  // of the processor, up to a null
  acc_file file;
  int weights;
  const int64_t *offsets;   // of each weight in the file
  const model_port *ports;  // the inputs, then the outputs
  const acc_input *inputs;
  const char *in_place;  // for each output, whether the program writes it over the input it feeds
  int symbols, numbers, probes;
  const acc_binding *bindings;
  const char *const *faults;  // the message of each of the program's checks
  void (*shapes)(const int64_t *sizes, acc_shape *of_ports, int64_t *probe_bytes, int *overflow);
  // These return null, or the message of a guard that fails.
  const char *(*before)(const int64_t *sizes, acc_number *numbers);
  const char *(*after)(const int64_t *sizes, char *const *probes);
} acc_description;

extern const acc_description acc_described;
