// Convolutions in fewer bits. acc/acc_ops/narrow_convolution.py defines their values.
//
// A kernel rounds its input to codes in scratch memory, and passes rows of those over panels of
// weights. Results are floats. A panel is, in words of 32 bits:
//
//   int8   [column] scales, [column] minus the sums of the codes, then [word of depth][column]
//   int16  [column] scales, then [word of depth][column]
//   bf16   [word of depth][column]
//
// Its depth is some runs of codes, and zeros fill the last step of each.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>  // before vec.h, which reads only a part of it
#endif

#include "../ahead.h"
#include "../storage.h"

#if !defined(__OPTIMIZE__) || \
    defined(ACC_PORTABLE_LANES)  // these forms only need to compile quickly
#undef INLINE
#define INLINE static __attribute__((noinline, unused))
#endif

#define WORD 4  // bytes
#define STEP 8  // bytes of depth

typedef enum { BF16, INT16, INT8, FORMATS } code_format;

#if defined(ACC_AVX512) && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i integers;
#elif defined(ACC_AVX2)
#define X86(name) _mm256_##name
typedef __m256i integers;
#endif

// An input's int8 codes run from this to 255 more, as the processor's dot product takes them.
#if defined(ACC_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define LOWEST_CODE -128
#else
#define LOWEST_CODE 0
#endif

static inline int64_t code_bytes(code_format format) { return format == INT8 ? 1 : 2; }
static inline int64_t header_rows(code_format format) {
  return (format != BF16) + (format == INT8);
}
static inline int64_t whole_lines(int64_t bytes) { return acc_round_up(bytes, LINE_BYTES); }

// An integer code stands for scale * (the code - zero). Only int8 has zeros.
typedef struct {
  float *scales;
  int32_t *zeros;
} scalings;

// Round `count` pixels of the job's channels, each with a scaling of its own, to rows that start
// `pitch` bytes apart. It writes whole vectors of codes, and of scalings.
void acc_round_rows(code_format format, const acc_layer_job *job, const float *const *rows,
                    int64_t count, char *to, int64_t pitch, scalings found);

// The images of a job, each with one scaling, and with its padding made real.
typedef struct {
  int64_t height, line_bytes;  // a line has a spare step at its end
  char *codes;
  scalings scalings;
  void *spans;
  int64_t bytes;  // of all those
} rounded_images;

rounded_images acc_images_at(code_format format, const acc_layer_job *job, int threads,
                             char *memory);

// The whole team calls it, and it returns when all is done.
void acc_round_images(code_format format, const acc_team *team, const acc_layer_job *job,
                      const rounded_images *to);

// c = clamp(a b + bias + addend), for some rows and one panel.
typedef struct {
  // A row is `y_taps` by `x_taps` runs of `depth` bytes, which start these steps apart. The first
  // is `offset` from its pointer.
  const void *const *a;
  int64_t rows, offset, y_taps, x_taps, y_step, x_step, depth;
  const float *scales;
  const int32_t *zeros;
  int64_t scales_step;  // from row to row
  const char *b;
  int64_t panel;
  acc_ahead ahead;
  float *c;
  int64_t c_stride, columns;
  int is_bare;                 // in int16: c is whole vectors, and the rest is unused
  const float *bias, *addend;  // either may be null, and the addend may be c. int16 has none
  int64_t addend_stride;
  float low, high;
} code_product;

void acc_multiply_codes(code_format format, const code_product *product);
