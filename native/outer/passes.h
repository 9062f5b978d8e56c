// The two passes that an outer step makes over the shared values: one before its round, and one after it.
//
// Each product and each sum is rounded by itself, and sums have a fixed order, so every variant gives the same bits.
#pragma once

#include "kernels/team.h"
#include "outer/jobs.h"

namespace p2pavg {

// SplitMix64's finaliser, which is one-to-one.
P2P_INLINE constexpr uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

struct DigestKeys {
  static constexpr int kCount = 2 * kBlockValues;  // a block of fp64 has so many words
  uint32_t words[kCount] = {};

  constexpr DigestKeys() {
    for (int i = 0; i < kCount; ++i) words[i] = static_cast<uint32_t>(mix(0x9e3779b97f4a7c15 * (i + 1))) | 1;
  }
};

inline constexpr DigestKeys kDigestKeys;

// `Team` must be private to the calling file, so that each variant gets its own copy of the steps.
template <class Team, class Real>
class OuterPasses {
 public:
  P2P_STEP static Measures subtract(const Difference& job) {
    if (job.dtype == Format::kBFloat16) return subtract_from(job, [](Real x) P2P_LAMBDA { return as_bfloat(x); });
    if (job.dtype == Format::kFloat16) return subtract_from(job, [](Real x) P2P_LAMBDA { return as_half(x); });
    return subtract_from(job, [](Real x) P2P_LAMBDA { return x; });
  }

  P2P_STEP static void step(const SgdStep& job) {
    if (job.buffer) return job.new_buffer ? step_with<true, true>(job) : step_with<true, false>(job);
    return job.new_buffer ? step_with<false, true>(job) : step_with<false, false>(job);
  }

 private:
  static constexpr int kWords = sizeof(Real) / sizeof(uint32_t);

  P2P_INLINE static Real as_bfloat(Real x) { return from_bfloat(to_bfloat(static_cast<float>(x))); }
  P2P_INLINE static Real as_half(Real x) { return from_half(to_half(static_cast<float>(x))); }

  // One loop does it all, so that the arithmetic passes while memory is awaited. A block's digest is the product of its
  // words with fixed keys, which two blocks have in common for at most one choice of keys in 2^31.
  template <class F>
  P2P_INLINE static Measures subtract_from(const Difference job, F rounded) {
    alignas(64) double squares[kBlockValues] = {};
    uint64_t digest = 1;
    for (int64_t first = 0; first < job.count; first += kBlockValues) {
      const int n = static_cast<int>(at_most<int64_t>(kBlockValues, job.count - first));
      const Byte *shared = job.shared + first * sizeof(Real), *launched = job.launched + first * sizeof(Real);
      Byte* update = job.update + first * sizeof(Real);
      P2P_INDEPENDENT
      for (int i = 0; i < n; ++i) {
        const Real moved = rounded(load<Real>(shared, i)) - load<Real>(launched, i);
        squares[i] += double{moved} * moved;
        for (int w = 0; w < kWords; ++w) {
          digest += uint64_t{load<uint32_t>(shared, kWords * i + w)} * kDigestKeys.words[kWords * i + w];
        }
        store(update, i, moved);
      }
      digest = mix(digest);
    }
    for (int half = kBlockValues / 2; half > 0; half /= 2) {
      Team{}.each(half, [&](int i) P2P_LAMBDA { squares[i] += squares[half + i]; });
    }
    return {squares[0], digest};
  }

  template <bool kReadsBuffer, bool kWritesBuffer>
  P2P_INLINE static void step_with(const SgdStep job) {
    const SgdSettings& given = job.settings;
    const Real lr = static_cast<Real>(given.lr), momentum = static_cast<Real>(given.momentum);
    const Real share = static_cast<Real>(1 - given.dampening), decay = static_cast<Real>(given.weight_decay);
    const Real sign = given.maximize ? -1 : 1;
    const bool decays = given.weight_decay != 0, has_momentum = given.momentum != 0;
    const bool looks_ahead = has_momentum && given.nesterov;
    P2P_INDEPENDENT
    for (int64_t i = 0; i < job.count; ++i) {
      const Real value = load<Real>(job.values, i), plain = load<Real>(job.gradient, i);
      const Real gradient = decays ? value * decay + sign * plain : sign * plain;
      const Real buffer = kReadsBuffer ? load<Real>(job.buffer, i) * momentum + gradient * share : gradient;
      if (kWritesBuffer) store(job.new_buffer, i, has_momentum ? buffer : plain);
      store(job.new_values, i, value - (looks_ahead ? buffer * momentum + gradient : buffer) * lr);
    }
  }
};

template <class Team>
constexpr OuterKernels outer_kernels() {
  using Single = OuterPasses<Team, float>;
  using Double = OuterPasses<Team, double>;
  const auto subtract = [](const Difference& job) {
    return job.dtype == Format::kFloat64 ? Double::subtract(job) : Single::subtract(job);
  };
  const auto step = [](const SgdStep& job) { job.dtype == Format::kFloat64 ? Double::step(job) : Single::step(job); };
  return {subtract, step};
}

}  // namespace p2pavg
