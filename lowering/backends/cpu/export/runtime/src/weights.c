// The weights file: a header, then each array as the kernels read it.
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime.h"

typedef struct {
  char magic[32], fingerprint[32];
} header;

static const char magic[32] = "acc weights\n";

#define REFUSE(format, ...)                                                                      \
  acc_fail(MODEL_BAD_WEIGHTS, "%s " format "\n  next: use the file that came with this library", \
           path, ##__VA_ARGS__)

#define CHUNK (4 << 20)  // bytes

typedef struct {
  char *file;
  _Atomic int64_t next;  // the start of the first chunk that no thread has taken
  _Atomic uint64_t sum, sum_of_sums;
} checksum;

// Each chunk is let go of again, so that the rows of a table which no call reads cost no memory.
static void add_chunks(void *data) {
  checksum *const total = data;
  const int64_t length = acc_described.file.length;
  for (int64_t begin; (begin = atomic_fetch_add(&total->next, CHUNK)) < length;) {
    const int64_t end = acc_min(begin + CHUNK, length);
    uint64_t sum = 0, sum_of_sums = 0;
    for (int64_t at = acc_max(begin, sizeof(header)); at < end; at += 64) {
      const uint32_t *const words = (const uint32_t *)(total->file + at);
      _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) sum_of_sums += sum += words[i];
    }
    total->sum += sum;
    total->sum_of_sums += sum_of_sums + sum * ((length - end) / sizeof(uint32_t));
    madvise(total->file + begin, end - begin, MADV_DONTNEED);
  }
}

static int is_intact(char *file, acc_crew *crew) {
  checksum total = {file};
  acc_crew_share(crew, add_chunks, &total);
  return total.sum == acc_described.file.sum && total.sum_of_sums == acc_described.file.sum_of_sums;
}

static model_status map(const char *path, int descriptor, acc_crew *crew, char **mapped) {
  const int64_t length = acc_described.file.length;
  struct stat status;
  header head;
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode)) return REFUSE("is not a file");
  if (read(descriptor, &head, sizeof head) != sizeof head ||
      memcmp(head.magic, magic, sizeof magic)) {
    return REFUSE("is not a weights file");
  }
  if (memcmp(head.fingerprint, acc_described.file.fingerprint, sizeof head.fingerprint)) {
    return REFUSE("has the weights of another export");
  }
  if (status.st_size != length) {
    return REFUSE("is %s: it has %" PRId64 " bytes, not %" PRId64,
                  status.st_size < length ? "truncated" : "too long", (int64_t)status.st_size,
                  length);
  }
  char *file = mmap(NULL, length, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (file == MAP_FAILED) {
    return acc_fail(errno == ENOMEM ? MODEL_NO_MEMORY : MODEL_BAD_WEIGHTS, "cannot map %s: %m",
                    path);
  }
  madvise(file, length, MADV_HUGEPAGE);  // for the file systems that have them
  if (!is_intact(file, crew)) {
    munmap(file, length);
    return REFUSE("is damaged: its checksum is wrong");
  }
  *mapped = file;
  return MODEL_OK;
}

model_status acc_map_weights(const char *path, acc_crew *crew, char **mapped) {
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // not to wait on a pipe
  if (descriptor < 0) return acc_fail(MODEL_BAD_WEIGHTS, "cannot open %s: %m", path);
  const model_status status = map(path, descriptor, crew, mapped);
  close(descriptor);
  return status;
}
