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

#if (defined(ACC_AVX512) && defined(__AVX512VNNI__)) || (defined(ACC_AVX2) && defined(__AVXVNNI__))
#define ACC_VNNI
#endif
// Cores with AMX take as long for one dot product of bf16 pairs as for four multiply-adds (measured
// on Sapphire Rapids), so they widen instead.
#if defined(ACC_AVX512) && defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define ACC_BF16
#endif

// Roughly how many times as fast as fp32's each tile of a narrow convolution is. On AVX2, Zen gains
// more than Intel.
#if defined(ACC_VNNI)
#define UINT8_SPEEDUP 4
#define INT16_SPEEDUP 2
#elif defined(ACC_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define UINT8_SPEEDUP 4
#define INT16_SPEEDUP 0.25
#elif defined(ACC_AVX2)
#define UINT8_SPEEDUP 2.3
#define INT16_SPEEDUP 1.7
#elif defined(ACC_AVX512) && defined(__AVX512BW__)
#define UINT8_SPEEDUP 1.6
#define INT16_SPEEDUP 1
#else
#define UINT8_SPEEDUP 0.25
#define INT16_SPEEDUP 0.25
#endif
#if defined(ACC_BF16)
#define BF16_SPEEDUP 2
#else
#define BF16_SPEEDUP 1
#endif

#endif
