// The kernels that generated code calls. Images are dense and channels-last: [batch][y][x][channel].
//
// Every thread of the team calls each kernel with the same arguments, and does its own share.
// The caller waits for the team before it reads a result. A kernel that needs scratch memory
// says how many floats, for the whole team, in its `_scratch` function.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The entry points of the OpenMP runtime that torch has loaded. A second pool would fight it.
typedef struct {
  void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
  void (*barrier)(void);
  int (*thread_index)(void);
  int (*thread_count)(void);
} acc_openmp;

typedef struct {
  int index, count;
  void (*barrier)(void);
} acc_team;

typedef struct {
  const int64_t *sizes;  // the values of the dynamic sizes
  float *const *weights, *const *inputs, *const *outputs;
  float *arena;  // aligned to 64 bytes
} acc_call;

// Run `program` on at most `threads` threads, in one parallel region.
void acc_launch(void (*program)(const acc_team *, const acc_call *), const acc_call *call,
                int threads, const acc_openmp *openmp);

static inline void acc_wait(const acc_team *team) {
  if (team->count > 1) team->barrier();
}

static inline int64_t acc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t acc_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t acc_ceildiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t acc_aligned(int64_t floats) { return acc_ceildiv(floats, 16) * 16; }

static inline int64_t acc_floordiv(int64_t a, int64_t b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

typedef struct {
  int64_t begin, end;
} acc_range;

// Part `index` of `total` items, split into `parts` as evenly as they go.
static inline acc_range acc_part(int64_t total, int64_t parts, int64_t index) {
  return (acc_range){total * index / parts, total * (index + 1) / parts};
}

static inline acc_range acc_share(const acc_team *team, int64_t total) {
  return acc_part(total, team->count, team->index);
}

// output = clamp(product + bias + residual, low, high). The bias is padded to whole panels, and
// the residual, which may be null, is laid out as the output is.
typedef struct {
  const float *bias, *residual;
  float low, high;
} acc_epilogue;

typedef struct {
  int64_t size, out_size, kernel, stride, padding, dilation;
} acc_axis;

typedef struct {
  int64_t batch, channels, out_channels;
  acc_axis y, x;
} acc_window;

// The numbers of floats in a vector, and of output channels in a panel of packed weights.
int acc_lanes(void);
int acc_panel(void);

// Weights: [panel][kernel y][kernel x][channel][PANEL]. A matrix product is a 1x1 convolution.
int64_t acc_conv_scratch(const acc_window *shape, int threads);
void acc_conv(const acc_team *team, const acc_window *shape, const float *input,
              const float *weights, const acc_epilogue *epilogue, float *output, float *scratch);

// A 3x3 convolution with stride and dilation 1, in output tiles of side `m`, which is 2 or 4.
// Both numbers of channels are multiples of LANES. Weights: [panel][(m + 2)^2][channel][PANEL].
int64_t acc_winograd_scratch(const acc_window *shape, int m, int threads);
void acc_winograd(const acc_team *team, const acc_window *shape, int m, const float *input,
                  const float *weights, const acc_epilogue *epilogue, float *output,
                  float *scratch);

typedef enum {
  ACC_POOL_MAX,
  ACC_POOL_MEAN,               // of the cells inside the image
  ACC_POOL_MEAN_WITH_PADDING,  // the padding counts as zeros
  ACC_POOL_ADAPTIVE_MEAN,      // the windows follow from the two sizes alone
} acc_pool_kind;

void acc_pool(const acc_team *team, const acc_window *shape, acc_pool_kind kind,
              const float *input, float *output);
