// Whether this processor has the instructions that the kernels were built with.
#include <string.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX };
enum { YMM = 0x06, ZMM = 0xe6 };  // the registers that the system must save, as bits of XCR0
enum { OSXSAVE = 1 << 27 };

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, saved;
} features[] = {
    {"fma", 1, 0, ECX, 12, YMM},        {"f16c", 1, 0, ECX, 29, YMM},
    {"avx2", 7, 0, EBX, 5, YMM},        {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},   {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vnni", 7, 0, ECX, 11, ZMM}, {"avx512bf16", 7, 1, EAX, 5, ZMM},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return words[word];
}

static int has(const char *name) {
  if (!(cpuid(1, 0, ECX) & OSXSAVE)) return 0;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  for (size_t i = 0; i < sizeof features / sizeof *features; i++) {
    if (strcmp(name, features[i].name) || features[i].saved & ~saved) continue;
    return cpuid(features[i].leaf, features[i].subleaf, features[i].word) >> features[i].bit & 1;
  }
  return 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static int has(const char *name) {
  return !strcmp(name, "asimddp") && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#else
static int has(const char *name) { return 0; }
#endif

model_status acc_check_processor(void) {
  for (const char *const *feature = acc_described.features; *feature; feature++) {
    if (has(*feature)) continue;
    return acc_fail(MODEL_WRONG_PROCESSOR,
                    "the model was exported for %s, and this processor lacks %s\n"
                    "  next: export it for another target",
                    acc_described.target, *feature);
  }
  return MODEL_OK;
}
