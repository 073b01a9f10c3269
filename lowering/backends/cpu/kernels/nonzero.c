// The places of a mask's true elements. Each thread counts those in its share, and so learns from
// the others' counts where its own go.
#include <string.h>

#include "kernels.h"

#define RUN 64  // elements, which make one word of bits

static inline uint64_t bits_of(const uint8_t *bytes, int64_t count) {
  uint8_t padded[RUN];
  if (count < RUN) bytes = memcpy(memset(padded, 0, RUN), bytes, count);
  const uint64_t low_bits = 0x7f7f7f7f7f7f7f7f;
  uint64_t bits = 0;
  for (int at = 0; at < RUN; at += 8) {
    uint64_t word;
    memcpy(&word, bytes + at, sizeof word);
    const uint64_t flags = (((word & low_bits) + low_bits) | word) & ~low_bits;
    bits |= flags * 0x0002040810204081 >> 56 << at;  // the product lines up each byte's top bit
  }
  return bits;
}

static int64_t scratch_for(const void *data, int threads) {
  const acc_nonzero_job *job = data;
  return (threads + acc_ceildiv(job->length, RUN)) * sizeof(int64_t) / sizeof(float);
}

static void run(const acc_team *team, const void *data, float *scratch) {
  const acc_nonzero_job *job = data;
  const uint8_t *mask = job->mask.data;
  int64_t *counts = (int64_t *)scratch, *output = job->output.data;
  uint64_t *words = (uint64_t *)counts + team->count;
  const acc_range mine = acc_share(team, acc_ceildiv(job->length, RUN));
  int64_t found = 0;
  for (int64_t at = mine.begin; at < mine.end; at++) {
    words[at] = bits_of(mask + at * RUN, job->length - at * RUN);
    found += __builtin_popcountll(words[at]);
  }
  counts[team->index] = found;
  acc_wait(team);

  int64_t next = 0;
  for (int earlier = 0; earlier < team->index; earlier++) next += counts[earlier];
  const int64_t count = job->count;
  for (int64_t at = mine.begin; at < mine.end; at++) {
    for (uint64_t bits = words[at]; bits && next < count; bits &= bits - 1) {
      output[next++] = at * RUN + __builtin_ctzll(bits);
    }
  }
  while (team->index == team->count - 1 && next < count) output[next++] = -1;
}

const acc_kernel acc_nonzero = {run, scratch_for};
