// Built with -mavx2 -mf16c. The compiler vectorises everything but the half conversions, which are spelled out here.
#include <immintrin.h>

#include "kernels/block_kernel.h"
#include "kernels/variants.h"
#include "outer/passes.h"

namespace p2pavg {
namespace {

struct Avx2Team : SerialTeam {
  static constexpr int kLanes = 8;

  // Left rolled, this loop is vectorised into one iteration, and the array that it works on stays in a register.
  template <class F>
  P2P_INLINE static void each_lane(F step) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) step(lane);
  }

  template <class F>
  P2P_INLINE void read_halves(const Byte* from, int n, F take) const {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) {
      alignas(32) float wide[kLanes];
      _mm256_store_ps(wide, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i))));
      each_lane([&](int lane) P2P_LAMBDA { take(i + lane, wide[lane]); });
    }
    for (; i < n; ++i) take(i, from_half(load<uint16_t>(from, i)));
  }

  template <class F>
  P2P_INLINE void write_halves(Byte* to, int n, F give) const {
    int i = 0;
    for (; i + kLanes <= n; i += kLanes) {
      alignas(32) float wide[kLanes];
      each_lane([&](int lane) P2P_LAMBDA { wide[lane] = give(i + lane); });
      const __m128i halves = _mm256_cvtps_ph(_mm256_load_ps(wide), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), halves);
    }
    for (; i < n; ++i) store(to, i, to_half(give(i)));
  }
};

}  // namespace

void run_avx2(const Job& job, const Block* blocks, int count) {
  AnyWorkspace space;
  for (int i = 0; i < count; ++i) run_block(Avx2Team{}, &space, job, blocks[i], i);
}

const OuterKernels kAvx2Outer = outer_kernels<Avx2Team>();

}  // namespace p2pavg
