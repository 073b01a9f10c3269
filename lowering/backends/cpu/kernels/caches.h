// The caches of the processor that is running. They set the sizes of blocks.
#pragma once

#include <stdint.h>
#include <unistd.h>

#define LINE_BYTES 64
#define LINE 16  // floats in a cache line
#define USUAL_CORE_CACHE (1 << 20)

// The bytes in the largest cache that a core has to itself.
static inline int64_t acc_core_cache(void) {
#if defined(_SC_LEVEL2_CACHE_SIZE)
  static _Atomic int64_t known;  // asking may trap to a hypervisor
  if (!known) {
    const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    known = bytes > 0 ? bytes : USUAL_CORE_CACHE;
  }
  return known;
#else
  return USUAL_CORE_CACHE;
#endif
}

// Whether so many bytes stay there while activations stream through.
static inline int acc_stays_in_cache(int64_t bytes) { return bytes <= acc_core_cache() / 8 * 5; }
