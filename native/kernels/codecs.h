// The wire formats, one block at a time. p2pavg/compression/codecs.py specifies them.
//
// `Real` is double for fp64 tensors and float for the others. A decoder may be given any bytes at all. It calls
// take(i, weight * value) for each value, and returns bounds on the values.
#pragma once

#include "kernels/team.h"

namespace p2pavg {

// An array of Real with no alignment: in a tensor, on the wire or in a workspace.
template <class Real>
struct Values {
  const Byte* bytes;

  P2P_INLINE explicit Values(const void* start) : bytes(static_cast<const Byte*>(start)) {}
  P2P_INLINE Real operator[](int i) const { return load<Real>(bytes, i); }
};

template <class Team, class Real>
P2P_INLINE Extent<Real> extent_of(const Team& team, Values<Real> x, int n) {
  const auto keys = team.template extent<KeyOf<Real>>(n, [=](int i) P2P_LAMBDA { return to_key(x[i]); });
  return {from_key<Real>(keys.lo), from_key<Real>(keys.hi)};
}

// A power of two that moves a block away from both ends of Real's range, where differences or reciprocals overflow.
template <class Real>
P2P_INLINE Real safe_scale(Real lo, Real hi) {
  return lo > -1 && hi < 1 ? Real(0x1p80) : Real(0.25);
}

template <class Team, class Real>
P2P_INLINE void write_extent(const Team& team, Byte* wire, Extent<Real> extent) {
  team.each(2, [=](int i) P2P_LAMBDA { store(wire, i, i == 0 ? extent.lo : extent.hi); });
}

template <class Real>
struct Scaled16 {
  static constexpr int kHeader = 2 * sizeof(Real);
  Real lo, hi, offset, safe, gain;

  P2P_INLINE Scaled16(Real lo, Real hi) : lo(lo), hi(hi), offset(clamp(Real(0), lo, hi)), safe(safe_scale(lo, hi)) {
    const Real reach = at_least(hi - offset, offset - lo) * safe;
    gain = reach > 0 ? Real(0x1p14) / power_of_two_below(reach) : Real(1);
  }

  template <class Team>
  P2P_INLINE static void encode(const Team& team, Values<Real> x, int n, Byte* wire) {
    const Extent<Real> extent = extent_of(team, x, n);
    const Scaled16 s(extent.lo, extent.hi);
    write_extent(team, wire, extent);
    team.write_halves(wire + kHeader, n,
                      [=](int i) P2P_LAMBDA { return static_cast<float>((x[i] - s.offset) * s.safe * s.gain); });
  }

  template <class Team, class F>
  P2P_INLINE static Extent<Real> decode(const Team& team, const Byte* wire, int n, Real weight, F take) {
    const Scaled16 s(load<Real>(wire, 0), load<Real>(wire, 1));
    const Real loss = 1 / s.gain, back = 1 / s.safe;
    team.read_halves(wire + kHeader, n, [=](int i, float half) P2P_LAMBDA {
      take(i, weight * clamp(s.offset + half * loss * back, s.lo, s.hi));
    });
    return {s.lo, s.hi};
  }
};

template <class Real>
struct Uniform8 {
  static constexpr int kHeader = 2 * sizeof(Real), kSteps = 255;

  template <class Team>
  P2P_INLINE static void encode(const Team& team, Values<Real> x, int n, Byte* wire) {
    const Extent<Real> extent = extent_of(team, x, n);
    const Real safe = safe_scale(extent.lo, extent.hi), base = extent.lo * safe, width = extent.hi * safe - base;
    const Real gain = width > 0 ? kSteps / width : Real(0);
    write_extent(team, wire, extent);
    team.each(n, [=](int i) P2P_LAMBDA { wire[kHeader + i] = nearest((x[i] * safe - base) * gain); });
  }

  template <class Team, class F>
  P2P_INLINE static Extent<Real> decode(const Team& team, const Byte* wire, int n, Real weight, F take) {
    const Real lo = load<Real>(wire, 0), hi = load<Real>(wire, 1);
    const Real safe = safe_scale(lo, hi), back = 1 / safe, base = lo * safe, step = (hi * safe - base) / kSteps;
    const Real reach = at_least(-lo, hi);
    if (reach > Real(0x1p-60) && reach < Real(0x1p60)) {  // far from both ends of the range, the factors can be folded
      const Real start = weight * lo, stride = weight * step * back;
      team.each(n, [=](int i) P2P_LAMBDA { take(i, start + wire[kHeader + i] * stride); });
    } else {
      team.each(n, [=](int i) P2P_LAMBDA { take(i, weight * at_most((base + wire[kHeader + i] * step) * back, hi)); });
    }
    return {lo, hi};
  }
};

// Levels are spaced by squares, so that an outlier costs the small values of its block little precision.
template <class Real>
struct Blockwise8 {
  static constexpr int kHeader = sizeof(Real), kTop = 127;
  static constexpr Real kUnit = Real(1) / (kTop * kTop);
  static_assert(kTop * kTop * kUnit == 1, "the largest value must come back exactly");

  template <class Team>
  P2P_INLINE static void encode(const Team& team, Values<Real> x, int n, Byte* wire) {
    using Key = KeyOf<Real>;
    const auto sizes = team.template extent<Key>(n, [=](int i) P2P_LAMBDA { return bit_cast<Key>(magnitude(x[i])); });
    const Real peak = bit_cast<Real>(sizes.hi), safe = safe_scale(-peak, peak);
    const Real gain = peak > 0 ? kTop * kTop / (peak * safe) : Real(0);
    team.each(1, [=](int) P2P_LAMBDA { store(wire, 0, peak); });
    team.each(n, [=](int i) P2P_LAMBDA {
      wire[kHeader + i] = nearest(with_sign(square_root(magnitude(x[i]) * safe * gain), x[i]));
    });
  }

  template <class Team, class F>
  P2P_INLINE static Extent<Real> decode(const Team& team, const Byte* wire, int n, Real weight, F take) {
    const Real peak = load<Real>(wire), scale = weight * peak;
    team.each(n, [=](int i) P2P_LAMBDA {
      const Real level = static_cast<int8_t>(wire[kHeader + i]);
      take(i, level * magnitude(level) * kUnit * scale);
    });
    return {-peak, peak};
  }
};

// Fifteen even levels are too few to span a block that has an outlier, so each group of values has a scale of its own:
// the one of 256 fractions of the block's peak that is nearest to the group's. Rounding up would inflate every peak.
template <class Real>
struct Blockwise4 {
  using Key = KeyOf<Real>;
  static constexpr int kHeader = sizeof(Real), kTop = 7, kGroups = kBlockValues / kGroupValues;
  // The fractions are the floats from 1 downwards that have four bits behind the point.
  static constexpr int kFractionShift = (sizeof(Real) == 8 ? 52 : 23) - 4;
  static constexpr Real kUnit = Real(1) / (16 * kTop);  // of a code in the high half of a byte
  static_assert(16 * kTop * kUnit == 1, "the largest value must come back exactly");

  struct Scratch {
    Byte codes[kBlockValues + 1];
    Key peaks[kGroups];
    Real factors[kGroups];
  };

  P2P_INLINE static Real fraction(Byte scale) {
    return bit_cast<Real>(bit_cast<Key>(Real(1)) - (Key{scale} << kFractionShift));
  }

  // A peak exceeds its scale by at most 1/32, so it still rounds to kTop.
  P2P_INLINE static Byte nearest_scale(Real share) {
    const Key below_one = bit_cast<Key>(Real(1)) - bit_cast<Key>(magnitude(share));
    return static_cast<Byte>(clamp<Key>((below_one + (Key{1} << (kFractionShift - 1))) >> kFractionShift, 0, 255));
  }

  template <class Team>
  P2P_INLINE static Real find_peaks(const Team& team, Values<Real> x, int n, Scratch* scratch) {
    const int groups = static_cast<int>(groups_of(n));
    team.each(groups, [=](int g) P2P_LAMBDA {
      const int first = g * kGroupValues, end = at_most(first + kGroupValues, n);
      Key peak = 0;
      P2P_ROLLED
      for (int i = first; i < end; ++i) peak = at_least(peak, bit_cast<Key>(magnitude(x[i])));
      scratch->peaks[g] = peak;
    });
    return bit_cast<Real>(team.template extent<Key>(groups, [=](int g) P2P_LAMBDA { return scratch->peaks[g]; }).hi);
  }

  template <class Team>
  P2P_INLINE static void encode(const Team& team, Values<Real> x, int n, Byte* wire, Scratch* scratch) {
    const int groups = static_cast<int>(groups_of(n));
    const Real peak = find_peaks(team, x, n, scratch), safe = safe_scale(-peak, peak);
    const Real divisor = peak > 0 ? peak : Real(1);
    Byte *scales = wire + kHeader, *pairs = scales + groups, *codes = scratch->codes;
    team.each(1, [=](int) P2P_LAMBDA {
      store(wire, 0, peak);
      codes[n] = 0;  // pads an odd count
    });
    team.each(groups, [=](int g) P2P_LAMBDA {
      const Byte scale = nearest_scale(bit_cast<Real>(scratch->peaks[g]) / divisor);
      scales[g] = scale;
      scratch->factors[g] = kTop / (divisor * safe * fraction(scale));
    });
    const auto gain_of = [=](int g) P2P_LAMBDA {
      prefetch_next_block<Real>(x.bytes, g);  // memory would otherwise rest until the next block's peaks are sought
      return scratch->factors[g];
    };
    team.each_in_groups(n, gain_of, [=](int i, Real gain) P2P_LAMBDA { codes[i] = nearest(x[i] * safe * gain); });
    team.each((n + 1) / 2, [=](int j) P2P_LAMBDA { pairs[j] = (codes[2 * j] & 15) | codes[2 * j + 1] << 4; });
  }

  template <class Team, class F>
  P2P_INLINE static Extent<Real> decode(const Team& team, const Byte* wire, int n, Real weight, F take,
                                        Scratch* scratch) {
    const Real peak = load<Real>(wire), weighted = weight * peak;
    const Byte *scales = wire + kHeader, *pairs = scales + groups_of(n);
    Byte* codes = scratch->codes;
    team.each((n + 1) / 2, [=](int j) P2P_LAMBDA {
      codes[2 * j] = pairs[j] << 4;
      codes[2 * j + 1] = pairs[j] & 0xf0;
    });
    team.each_in_groups(
        n, [=](int g) P2P_LAMBDA { return fraction(scales[g]) * weighted; },
        [=](int i, Real scale) P2P_LAMBDA { take(i, static_cast<int8_t>(codes[i]) * kUnit * scale); });
    return {-peak, peak};
  }
};

// Knots cut a block into intervals that hold about as many values each, and each interval has evenly spaced levels.
template <class Real>
struct Quantile8 {
  static constexpr int kHeader = kQuantileKnots * sizeof(Real), kIntervals = kQuantileKnots - 1, kSteps = 17;
  static constexpr int kLevels = kIntervals * kSteps + 1, kSamples = 64;
  static_assert(kLevels == 256, "every byte must name a level");

  struct Scratch {
    KeyOf<Real> samples[kSamples], sorted[kSamples];
    Real levels[kLevels];
  };

  struct Knots {
    Real at[kQuantileKnots];
  };

  // Sorts by counting, which has no branches. Golden-ratio positions can't fall in step with a matrix's columns.
  template <class Team>
  P2P_INLINE static void sort_samples(const Team& team, Values<Real> x, int n, Scratch* scratch) {
    team.each(kSamples, [=](int i) P2P_LAMBDA {
      scratch->samples[i] = to_key(x[static_cast<int>(uint64_t{0x9e3779b9u * static_cast<uint32_t>(i)} * n >> 32)]);
    });
    team.each(kSamples, [=](int i) P2P_LAMBDA {
      const KeyOf<Real> key = scratch->samples[i];
      int rank = 0;
      for (int j = 0; j < kSamples; ++j) rank += (scratch->samples[j] < key) | ((scratch->samples[j] == key) & (j < i));
      scratch->sorted[rank] = key;
    });
  }

  template <class Team>
  P2P_INLINE static void encode(const Team& team, Values<Real> x, int n, Byte* wire, Scratch* scratch) {
    const Extent<Real> extent = extent_of(team, x, n);
    sort_samples(team, x, n, scratch);
    team.each(kQuantileKnots, [=](int k) P2P_LAMBDA {
      const Real inner = from_key<Real>(scratch->sorted[at_most(k * kSamples / kIntervals, kSamples - 1)]);
      store(wire, k, k == 0 ? extent.lo : k == kIntervals ? extent.hi : inner);
    });
    const Real safe = safe_scale(extent.lo, extent.hi);
    Knots knots;
    for (int k = 0; k < kQuantileKnots; ++k) knots.at[k] = load<Real>(wire, k) * safe;
    team.each(n, [=](int i) P2P_LAMBDA { wire[kHeader + i] = code(knots, x[i] * safe); });
  }

  P2P_INLINE static Byte code(const Knots& knots, Real x) {
    Real lo = knots.at[0], hi = knots.at[1];
    Real start = 0;
    P2P_UNROLL
    for (int k = 1; k < kIntervals; ++k) {
      const Real knot = knots.at[k], next = knots.at[k + 1];
      lo = x >= knot ? knot : lo;
      hi = x >= knot ? next : hi;
      start += x >= knot ? Real(kSteps) : Real(0);
    }
    return nearest(start + (hi > lo ? (x - lo) / (hi - lo) * kSteps : Real(0)));
  }

  template <class Team, class F>
  P2P_INLINE static Extent<Real> decode(const Team& team, const Byte* wire, int n, Real weight, F take,
                                        Scratch* scratch) {
    const Values<Real> knots(wire);
    const Real safe = safe_scale(knots[0], knots[kIntervals]), back = 1 / safe;
    team.each(kQuantileKnots, [=](int k) P2P_LAMBDA {
      const Real lo = knots[k], hi = knots[at_most(k + 1, kIntervals)], step = (hi * safe - lo * safe) / kSteps;
      scratch->levels[k * kSteps] = lo;
      if (k == kIntervals) return;
      for (int s = 1; s < kSteps; ++s) scratch->levels[k * kSteps + s] = clamp((lo * safe + s * step) * back, lo, hi);
    });
    team.each(n, [=](int i) P2P_LAMBDA { take(i, weight * scratch->levels[wire[kHeader + i]]); });
    return {knots[0], knots[kIntervals]};
  }
};

}  // namespace p2pavg
