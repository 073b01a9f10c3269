// Reading weights at the memory's bandwidth, for a product with no arithmetic to hide them behind.
//
// The processor's own prefetcher keeps a few lines of each stream on their way. One core of Zen 3
// reads 9 GB/s from one stream and 17 from four; prefetch instructions only slow the latter down.
#pragma once

#include "team.h"

#define STREAMS 4
#define STREAMED_BYTES (1 << 20)  // that a thread takes at a time

// Into how many parts to cut a thread's panels of so many bytes, so that others can take some over.
static inline int64_t acc_streamed_parts(int64_t panels, int64_t bytes) {
  return acc_ceildiv(panels, acc_max(STREAMED_BYTES / bytes, STREAMS));
}
