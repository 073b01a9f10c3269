// Layers in fewer bits. acc/ir/rounding.py defines each format's values, to the bit.
//
// The driver narrows the input into scratch memory, and passes it over panels of weights. Results
// leave a tile as floats. A panel is, in words:
//
//   int8  [column] scales, [column] sums of the codes, then [word of depth][column]
//   int4  the same two rows, then for each group of 32: [column] of 16 bits, which hold a step and
//         a base, and [4][column]. The low nibbles of those, and then the high ones, are a word of
//         depth each. Its int8 codes are nibble * step + base
//   bf16  [word of depth][column]
#pragma once

#include "../kernels.h"
#include "words.h"

#define HEADER_ROWS 2  // of a panel of integers
#define GROUP 32       // int4 weights that share a step and a base

// The least and the largest of some values and 0. `high` is not finite if any value is not.
typedef struct {
  float low, high;
} acc_span;

// A value is scale * (its code as stored - zero).
typedef struct {
  float scale;
  int32_t zero;
} acc_scaling;

// c = clamp(a b + bias + addend), for some rows and one panel.
typedef struct {
  // A row is `y_taps` by `x_taps` runs of `depth` words, which start these steps apart.
  const word *const *a;
  const acc_scaling *scalings;  // of each row
  int64_t rows, y_taps, x_taps, y_step, x_step, depth;
  const word *header, *b;
  int64_t panel;
  word *expanded;    // room for B as int8, if it is compressed
  const char *cold;  // the weights that will next be wanted from main memory
  int64_t cold_bytes;
  float *c;
  int64_t c_stride, columns;
  const float *bias, *addend;  // either may be null, and the addend may be c
  int64_t addend_stride;
  float low, high;
} acc_narrow_product;

void acc_multiply_int8(const acc_narrow_product *product);
void acc_multiply_int4(const acc_narrow_product *product);
void acc_multiply_bf16(const acc_narrow_product *product);

typedef struct {
  int64_t per_word;  // activations
  int64_t unit;      // channels are padded to a multiple of it
  int64_t bytes;     // that so many weights take
  int is_scaled, is_compressed;
  // `count` values, and then zeros, as `words` words.
  void (*narrow)(const float *from, int64_t count, acc_scaling scaling, word *to, int64_t words);
  void (*multiply)(const acc_narrow_product *product);
} acc_format;

acc_span acc_span_of(const float *first, int64_t rows, int64_t stride, int64_t count);
acc_scaling acc_scaling_for(acc_span span);

void acc_run_narrow(const acc_format *format, const acc_team *team, const acc_layer_job *job,
                    float *scratch);
int64_t acc_narrow_scratch(const acc_format *format, const acc_layer_job *job, int threads);
