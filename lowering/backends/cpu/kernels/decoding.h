// What attention does if it has few queries.
#pragma once

#include "kernels.h"

static inline int acc_is_decoding(const acc_attention_job *job) {
  return job->queries <= ACC_FEW_QUERIES;
}

int64_t acc_decoding_scratch(const acc_attention_job *job, int threads);
void acc_decoding(const acc_team *team, const acc_attention_job *job, float *scratch);
