#include "kernels/block_kernel.h"
#include "kernels/variants.h"
#include "outer/passes.h"

namespace p2pavg {
namespace {

struct PortableTeam : SerialTeam {};

}  // namespace

void run_portable(const Job& job, const Block* blocks, int count) {
  AnyWorkspace space;
  for (int i = 0; i < count; ++i) run_block(PortableTeam{}, &space, job, blocks[i], i);
}

const OuterKernels kPortableOuter = outer_kernels<PortableTeam>();

}  // namespace p2pavg
