#include "kernels/block_kernel.h"
#include "kernels/variants.h"

namespace p2pavg {
namespace {

struct PortableTeam : SerialTeam {};

}  // namespace

void run_portable(const Job& job, const Block* blocks, int count) {
  AnyWorkspace space;
  for (int i = 0; i < count; ++i) run_block(PortableTeam{}, &space, job, blocks[i], i);
}

}  // namespace p2pavg
