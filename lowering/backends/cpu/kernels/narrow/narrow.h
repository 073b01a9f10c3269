// Linear layers and embeddings in fewer bits. acc/ir/encodings.py defines their values, to the bit.
//
// Inputs are padded to whole chunks. Packed integers start with a float factor for each input.
// Then, in any format, come strips of STRIP outputs. A line of a strip has a word for each output:
//
//   fp16  a line for each 2 inputs: all the halves of the first, and then those of the second
//   bf16  a line for each 2 inputs
//   int8  the scales, then a line for each 4 inputs, whose codes are stored with 128 added
//   int4  the scales, then for each chunk: a line of steps and bases, and 8 lines whose low nibbles
//         stand for a line of int8, and whose high ones for the next. Each half of a word has a
//         step in its low byte and a base in its high one, and stores nibble * step + base
//
// The narrowed rows of a tile are [chunk][row], so that it reads them as one stream.
#pragma once

#include "../kernels.h"
#include "dots.h"

#define STRIP (LANES == 16 ? 32 : 16)
// The most rows of a tile, whose sums take three quarters of the vector registers.
#define TILE_ROWS (6 * TILE_VECTORS * LANES / STRIP)
#define INT4_TILE_ROWS (2 * TILE_ROWS / 3)
#define CHUNK_LINES 16  // of 16 or 8 bits
#define INT4_LINES (CHUNK_LINES / 2 + 1)

typedef struct {
  word codes[CHUNK_LINES];
  word multiplier;                       // of its sums, in the form that `run_total` takes
  word starts[CHUNK_LINES / RUN_LINES];  // of each run's sums, to cancel what was added to weights
  word totals;  // each half has the sum of the codes in that half of the words
} int8_chunk;

typedef struct {
  float values[2 * CHUNK_LINES];
} float_chunk;

#if defined(ACC_BF16)
typedef struct {
  word pairs[CHUNK_LINES];
} bf16_chunk;
#else
typedef float_chunk bf16_chunk;
#endif

// Some chunks of a tile's rows, and of a strip.
typedef struct {
  const void *rows;
  const word *weights;
  int64_t chunks;
  const char *next;  // weights to prefetch,
  int64_t step;      // and how many bytes of them for each chunk
} acc_operands;

// Add to sums of [row][STRIP], which are floats or integers, and start a cache line.
typedef void acc_tile(const acc_operands *operands, word *sums);
// By their rows, less one.
extern acc_tile *const acc_fp32_tiles[], *const acc_fp16_tiles[], *const acc_bf16_tiles[],
                                                                      *const acc_int8_tiles[],
                                                                          *const acc_int4_tiles[];

// Write chunks of a strip as floats, or int4 as int8.
typedef void acc_expander(const word *from, int64_t chunks, word *to);
acc_expander acc_expand_fp16, acc_expand_bf16, acc_expand_int4;

// A row of the input, and where its chunks go.
typedef struct {
  const float *values, *factors;
  int64_t count, chunks;
  float *room;  // for the floats of all the chunks
  char *to;
  int64_t stride;  // in bytes
} acc_narrowing;

typedef struct {
  int64_t inputs, bytes;  // of a chunk of a row
  int64_t lines;          // of a chunk of a strip
  int is_scaled;
  float (*narrow)(const acc_narrowing *row);  // returns the row's scale
  acc_tile *const *tiles;
  // For more rows than `most_rows`, a strip is worth expanding once. It may be null.
  acc_expander *expand;
  int64_t most_rows, expanded_lines;
  acc_tile *const *expanded_tiles;
} acc_format;

extern const acc_format acc_fp16_format, acc_bf16_format, acc_int8_format, acc_int4_format;
