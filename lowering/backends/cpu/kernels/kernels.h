// The hand-written kernels, and the job that each takes.
//
// Every thread of the team runs a kernel with the same job, and does its own share. A dynamic size
// may be 0, unless a job says otherwise.
//
// headers.py reads the structs here, so their declarations are kept plain, and each job follows the
// kernels that take it.
#pragma once

#include "team.h"

typedef struct {
  void (*run)(const acc_team *team, const void *job, float *scratch);  // aligned to 64 bytes
  int64_t (*scratch)(const void *job, int threads);  // in floats, for the whole team; may be null
} acc_kernel;

// Strides are in elements. Unless a job says otherwise, the last is 1. An absent operand is null.
typedef struct {
  void *data;
  int64_t strides[5];
} acc_view;

static inline float *acc_row(const acc_view *view, int64_t row) {
  return (float *)view->data + row * view->strides[0];
}

static inline float *acc_matrix(const acc_view *view, int64_t outer, int64_t inner) {
  return acc_row(view, outer) + inner * view->strides[1];
}

// A generated loop nest.
extern const acc_kernel acc_loop;
typedef struct {
  void (*run)(const acc_team *team, const int64_t *sizes, void *const *buffers);
  const int64_t *sizes;
  void *const *buffers;
} acc_loop_job;

// A generated loop that rewrites a block of a result while it is still in cache.
typedef struct {
  void (*run)(acc_range rows, acc_range columns, const int64_t *sizes, void *const *buffers);
  const int64_t *sizes;
  void *const *buffers;
} acc_epilogue;

static inline void acc_finish(const acc_epilogue *epilogue, acc_range rows, acc_range columns) {
  if (epilogue->run) epilogue->run(rows, columns, epilogue->sizes, epilogue->buffers);
}

typedef struct {
  int64_t size, out_size, kernel, stride, padding, dilation;
} acc_axis;

// output = epilogue(clamp(convolution + bias + residual, low, high)). A linear layer is a
// convolution along x with a kernel of 1.
//
// acc_conv       weights [group][panel][z][y][x][channel][column of the panel]
// acc_linear     the same weights, for a batch of one line of pixels
// acc_winograd   weights [panel][(tile + 2)^2][channel][column of the panel], for one group, a 3x3
//                kernel, no stride or dilation, and whole vectors of channels on both sides
// acc_depthwise  weights [vector][j][y][x][lane], where input channel c adds to output c ^ j.
//                A group has as many outputs as inputs: a power of two, and less than a vector.
//                It takes no residual
// acc_conv_bf16, acc_conv_int16, acc_conv_int8
//                weights as in narrow_conv/narrow_conv.h, for one group and no z. In bf16, a
//                pixel's channels are whole steps. In int16, the input is whole
// acc_winograd_int16
//                as acc_winograd, but a factor for each channel comes first, in whole cache lines
extern const acc_kernel acc_conv, acc_linear, acc_winograd, acc_depthwise, acc_conv_bf16,
    acc_conv_int16, acc_conv_int8, acc_winograd_int16;
typedef struct {
  acc_view input;             // [batch][z][y][x][channel]
  acc_view residual, output;  // [pixel][channel]; they may be the same memory
  acc_view weights, bias;
  int64_t batch, groups, channels, out_channels;  // the channels of one group
  acc_axis z, y, x;
  int64_t panel;       // output channels in a panel: whole vectors
  int64_t tile;        // the side of Winograd's output tile: 2 or 4
  int is_whole, zero;  // the inputs are whole numbers, from -zero to 255 - zero, and need no scale
  float low, high;
  acc_epilogue epilogue;
} acc_layer_job;

// output = epilogue(transposed convolution + bias). Each axis takes cell i through tap k to place
// i * stride + k * dilation - padding.
extern const acc_kernel acc_transposed;
typedef struct {
  acc_view input, output;  // [pixel][channel]
  acc_view weights, bias;  // [group][panel][channel][column], where a column is [z][y][x][output]
  int64_t batch, groups, channels, out_channels;  // the channels of one group
  acc_axis z, y, x;
  int64_t panel;  // or 0, if groups have one channel and the weights are as for acc_depthwise
  acc_epilogue epilogue;
} acc_transposed_job;

// output = epilogue(clamp(input weights' + bias + residual, low, high)), in a narrow format.
extern const acc_kernel acc_fp16, acc_bf16, acc_int8, acc_int4;
typedef struct {
  acc_view input, residual, output;  // [row][feature]; the last two may be the same memory
  acc_view weights, bias;            // as in narrow/narrow.h
  int64_t rows, inputs, outputs;     // only the rows may be 0
  float low, high;
  acc_epilogue epilogue;
} acc_narrow_job;

// The rows of a narrow table that the indices name.
extern const acc_kernel acc_bf16_lookup, acc_int8_lookup;
typedef struct {
  acc_view table;    // as in narrow/narrow.h
  acc_view indices;  // int64, all in range
  acc_view output;   // [index][feature]
  int64_t count, features;
} acc_lookup_job;

// Products of matrices that are both computed at run time.
extern const acc_kernel acc_matmul;
typedef struct {
  acc_view left, right;  // [outer][inner][row][k] and [outer][inner][k][column], with any strides
  acc_view output;       // [outer, inner, row][column]
  int64_t outer, inner, rows, depth, columns;
  acc_epilogue epilogue;
} acc_matmul_job;

// Rows ends[i - 1] to ends[i] - 1 are multiplied by the weights of group i. Any `ends` are safe:
// one is raised to those before it, and lowered to `rows`. The rows after the last are 0.
//
// The narrow kernels have no panel, and their weights are [group][as in narrow/narrow.h].
extern const acc_kernel acc_grouped, acc_fp16_grouped, acc_bf16_grouped, acc_int8_grouped,
    acc_int4_grouped;
typedef struct {
  acc_view input, output;  // [row][k] and [row][column]
  acc_view weights;        // [group][panel][k][column of the panel]
  acc_view ends;           // int32
  int64_t groups, rows, depth, columns, panel;
} acc_grouped_job;

// Call `multiply` for each group that has rows, and clear the rest.
typedef void acc_group_product(const acc_team *team, const acc_grouped_job *job, int64_t group,
                               acc_range rows, void *context);
void acc_each_group(const acc_team *team, const acc_grouped_job *job, void *context,
                    acc_group_product *multiply);

// How floats are stored.
#define ACC_STORED_FP32 0
#define ACC_STORED_BF16 1
#define ACC_STORED_FP16 2

#define ACC_FEW_QUERIES 4

// softmax(scale query key' + mask) value
extern const acc_kernel acc_attention;
typedef struct {
  acc_view query, key, value;  // [batch][head][position][feature]
  acc_view mask;               // [batch][head][key][query], with any strides
  acc_view output;             // [batch][position][head][feature]
  int64_t batch, heads, key_heads, value_heads, queries, keys, depth, value_depth;
  float scale;
  int storage;  // of the keys and values: fp32, unless the queries are few and 16 divides the
                // depths
  int is_causal;
  int mask_hides;    // a score under -inf is -inf, even if it is NaN
  int empty_is_nan;  // and not 0: the result for a query that sees no key
} acc_attention_job;

#define ACC_LSTM 0
#define ACC_GRU 1
#define ACC_RNN_TANH 2
#define ACC_RNN_RELU 3

// One direction of one recurrent layer. The columns of the weights and the bias are
// [vector of units][gate][lane], so that a few panels have all the gates of some units.
extern const acc_kernel acc_recurrent;
typedef struct {
  acc_view gates;                      // [step][batch][gate, unit]: what the input adds to each
  acc_view weights, bias;              // of the hidden state, in panels as for acc_conv
  acc_view first_state, first_cell;    // [batch][unit]; only an LSTM has a cell
  acc_view output, cell;               // [step][batch][unit], and [batch][unit]
  int64_t steps, batch, units, panel;  // there is at least one step
  int kind, is_reversed;
} acc_recurrent_job;

// Bag i joins the rows of the table that indices[bounds[i]] to indices[bounds[i + 1] - 1] name.
extern const acc_kernel acc_bags;
typedef struct {
  acc_view table, output;    // [row][feature]; the output is floats
  acc_view indices, bounds;  // int64, all in range
  acc_view factors;          // one for each index
  int64_t bags, features;
  int kind;         // of the table, as bags.c lists them
  int64_t skipped;  // a row that does not count, or -1
  int is_mean, is_max;
} acc_bags_job;

// The places of the first `k` elements of each row, once it is in order. NaN is the largest.
//
// acc_sort   has `k` equal to `length`, and keeps ties in order in rows of `stable_from` or more
// acc_topk   need not put those `k` in order, unless `is_sorted`
extern const acc_kernel acc_sort, acc_topk;
typedef struct {
  acc_view input, output;  // [row][place]; floats or int64, and int64
  int64_t rows, length, k, stable_from;
  int has_floats, is_descending, is_sorted;
} acc_sort_job;

// The places of the first `count` true elements, and -1 for those that are missing.
extern const acc_kernel acc_nonzero;
typedef struct {
  acc_view mask, output;  // bytes, and int64
  int64_t length, count;
} acc_nonzero_job;

// A box is kept unless the share of it and an earlier kept one that overlaps is over `threshold`.
extern const acc_kernel acc_nms;
typedef struct {
  acc_view boxes;   // [left, top, right, bottom, area][box]
  acc_view output;  // a byte for each box
  int64_t count;
  float threshold;
} acc_nms_job;

// The Fourier transform of each row of real numbers, up to half its length. It is made from a
// complex one of m points, where m is half the length if that is even, and otherwise all of it.
extern const acc_kernel acc_rfft;
typedef struct {
  acc_view input, window;  // [signal][frame][time], and [time], which multiplies each row
  acc_view output;         // [signal, frame][real, imaginary][frequency]
  acc_view turns;          // [t][real, imaginary] of exp(-2 pi i t / length)
  acc_view radices;        // int32, whose product is m: 4, 2 or odd
  acc_view places;         // int32: where passes of those radices leave each of the m frequencies
  int64_t rows, frames, length;
  float scale;
} acc_rfft_job;
