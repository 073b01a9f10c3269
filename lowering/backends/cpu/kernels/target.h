// The vectors of the instruction set that the compiler was told to use. target.py reads these.
//
// Define ACC_PORTABLE_LANES as 4, 8 or 16 to use no intrinsics at all.
#ifndef ACC_TARGET_H
#define ACC_TARGET_H

// TILE_VECTORS is the width of a product's tile: 4 with 32 vector registers, and 2 with 16.
#if ACC_PORTABLE_LANES == 4
#define LANES 4
#define TILE_VECTORS 4
#elif ACC_PORTABLE_LANES == 8
#define LANES 8
#define TILE_VECTORS 2
#elif ACC_PORTABLE_LANES == 16
#define LANES 16
#define TILE_VECTORS 4
#elif defined(__AVX512F__)
#define ACC_AVX512
#define LANES 16
#define TILE_VECTORS 4
#elif defined(__AVX2__) && defined(__FMA__)
#define ACC_AVX2
#define LANES 8
#define TILE_VECTORS 2
#elif defined(__aarch64__)
#define ACC_NEON
#define LANES 4
#define TILE_VECTORS 4
#else
#define LANES 4
#define TILE_VECTORS 2
#endif

#endif
