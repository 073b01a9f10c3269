// Reading weights at the memory's bandwidth, for a product with no arithmetic to hide them behind.
//
// A thread takes turns among some streams. One core of Zen 3 reads 9 GB/s from one and 17 from
// four, which prefetch instructions only slow down. On Zen 4, layers of under a megabyte take a
// quarter less time from one stream that is prefetched than from four.
#pragma once

#include "caches.h"
#include "target.h"
#include "team.h"

#if defined(ACC_AVX512)
#define STREAMS 1
#define STREAM_LEAD 8192  // bytes. From 6 to 16 KB is alike
#else
#define STREAMS 4
#define STREAM_LEAD 0
#endif
#define STREAMED_BYTES (1 << 20)  // that a thread takes at a time

// Before the first read of a stream.
static inline void acc_open_stream(const void *first) {
  for (int at = 0; at < STREAM_LEAD; at += LINE_BYTES) {
    __builtin_prefetch((const char *)first + at, 0, 2);
  }
}

// With each line that is read from it.
static inline void acc_read_on(const void *line) {
  if (STREAM_LEAD) __builtin_prefetch((const char *)line + STREAM_LEAD, 0, 2);
}

// Into how many parts to cut a thread's panels of so many bytes, so that others can take some over.
static inline int64_t acc_streamed_parts(int64_t panels, int64_t bytes) {
  return acc_ceildiv(panels, acc_max(STREAMED_BYTES / bytes, STREAMS));
}
