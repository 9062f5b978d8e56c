// Built with -mavx2 -mf16c. The compiler vectorises everything but the half conversions, which are spelled out here.
#include <immintrin.h>

#include "kernels/block_kernel.h"
#include "kernels/variants.h"

namespace p2pavg {
namespace {

struct Avx2Team : SerialTeam {
  template <class F>
  P2P_INLINE void read_halves(const Byte* from, int n, F take) const {
    alignas(32) float wide[kBlockValues];
    int i = 0;
    for (; i + 8 <= n; i += 8) {
      _mm256_store_ps(wide + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i))));
    }
    for (; i < n; ++i) wide[i] = _cvtsh_ss(load<uint16_t>(from, i));
    each(n, [&wide, take](int j) P2P_LAMBDA { take(j, wide[j]); });
  }

  template <class F>
  P2P_INLINE void write_halves(Byte* to, int n, F give) const {
    alignas(32) float wide[kBlockValues];
    each(n, [&wide, give](int j) P2P_LAMBDA { wide[j] = give(j); });
    int i = 0;
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_load_ps(wide + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), halves);
    }
    for (; i < n; ++i) store(to, i, to_half(wide[i]));
  }
};

}  // namespace

void run_avx2(const Job& job, const Block* blocks, int count) {
  AnyWorkspace space;
  for (int i = 0; i < count; ++i) run_block(Avx2Team{}, &space, job, blocks[i], i);
}

}  // namespace p2pavg
