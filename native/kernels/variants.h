// The CPU builds of the block kernel.
#pragma once

#include "kernels/job.h"

namespace p2pavg {

using Kernel = void (*)(const Job& job, const Block* blocks, int count);

void run_portable(const Job& job, const Block* blocks, int count);
void run_avx2(const Job& job, const Block* blocks, int count);  // only if P2PAVG_HAVE_AVX2

}  // namespace p2pavg
