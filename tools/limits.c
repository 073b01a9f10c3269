// The limits of one core, for tools/floors.py: multiply-adds, and reads from memory.
#include "program.h"
#include "streams.h"
#include "vec.h"

const acc_program program;  // every library has one

#define CHAINS 12  // enough to hide the latency of each

__attribute__((visibility("default"))) float multiply_add(int64_t count) {
  vec sums[CHAINS], total = {0};
  UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_splat(i);
  for (int64_t left = count / (CHAINS * LANES); left; left--) {
    UNROLL for (int i = 0; i < CHAINS; i++) sums[i] =
        vec_fma(sums[i], vec_splat(0.5f), vec_splat(1));
  }
  UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
  return total[0];
}

__attribute__((visibility("default"))) float add_up(const float *data, int64_t count) {
  vec total = {0};
  for (int64_t at = 0; at < count / STREAMS; at += LANES) {
    vec sum = {0};
    UNROLL for (int i = 0; i < STREAMS; i++) {
      acc_read_on(data + i * (count / STREAMS) + at);
      sum += vec_load(data + i * (count / STREAMS) + at);
    }
    total += sum;
  }
  return total[0];
}
