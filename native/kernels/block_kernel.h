// The four operations on one block. Decoding, weighting, summing and encoding all happen in a workspace that stays
// in the L1 cache or in shared memory, so main memory is read once and written once.
#pragma once

#include "kernels/codecs.h"

namespace p2pavg {

template <class Real>
struct alignas(64) Workspace {
  Real values[kBlockValues], sum[kBlockValues], lo[kBlockValues], hi[kBlockValues];
  Byte packed[2 * kBlockValues + kQuantileKnots * sizeof(Real)];  // a block in a format of at most 16 bits a value
  typename Quantile8<Real>::Scratch quantile;
  typename Blockwise4<Real>::Scratch nibbles;
};

union AnyWorkspace {
  Workspace<float> single;
  Workspace<double> twice;
};

// Whether a value of the tensor starts at this address. Strides are nested, so the greedy choice is the only one.
P2P_INLINE bool holds(const Views& views, const View& view, const Byte* address) {
  int64_t rest = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(view.data));
  if (rest < 0 || rest >= view.span) return false;
  if (view.rank == 0) return true;
  const Dim* dims = views.dims + view.dim + view.rank;
  for (int d = 0; d < view.rank; ++d) rest -= at_most(rest / dims[d].stride, dims[d].size - 1) * dims[d].stride;
  return rest == 0;
}

P2P_INLINE bool is_shadowed(const Views& views, const View& view, const Byte* address) {
  for (int s = 0; s < view.shadow_count; ++s) {
    if (holds(views, views.tensors[views.shadows[view.shadow + s]], address)) return true;
  }
  return false;
}

template <class Team, class Real>
class BlockKernel {
 public:
  P2P_INLINE BlockKernel(const Team& team, Workspace<Real>* space, const Job& job, const Block& block)
      : team_(team), space_(space), job_(job), block_(block), view_(job.views.tensors[block.tensor]), n_(block.count) {}

  P2P_STEP void run(int index) const {
    switch (job_.op) {
      case Op::kCheck:
        return check(job_.out + index);
      case Op::kEncode:
        return is_lossless() ? gather(job_.out + block_.wire) : encode_lossy(read_tensor(), job_.out + block_.wire);
      case Op::kReduce:
        return reduce(job_.out + block_.wire);
      case Op::kApply:
        return apply(job_.parts[0].wire + block_.wire);
    }
  }

 private:
  static constexpr Format kNative = sizeof(Real) == 8 ? Format::kFloat64 : Format::kFloat32;
  static constexpr int kGroup = 4;
  using Key = KeyOf<Real>;

  struct Group {
    const Byte* wires[kGroup];
    Real weights[kGroup];
  };

  P2P_INLINE bool is_lossless() const { return block_.format == block_.dtype; }
  P2P_INLINE Byte* contiguous_start() const { return view_.data + block_.first * value_bytes(block_.dtype); }

  // Whether the values lie as those of the workspace do, and no other tensor has any of them.
  P2P_INLINE bool is_plain_array() const {
    const bool is_aligned = reinterpret_cast<uintptr_t>(view_.data) % sizeof(Real) == 0;
    return block_.dtype == kNative && view_.rank == 0 && view_.shadow_count == 0 && is_aligned;
  }

  P2P_INLINE static Real largest(Format dtype) {
    return dtype == Format::kFloat16 ? kHalfMax : dtype == Format::kBFloat16 ? kBFloatMax : Traits<Real>::kMax;
  }

  P2P_STEP void check(Byte* flag) const {
    const bool found = block_.dtype == kNative
                           ? has_exponent<Key>(Traits<Real>::kExponent)
                           : has_exponent<int16_t>(block_.dtype == Format::kFloat16 ? 0x7c00 : 0x7f80);
    team_.each(1, [=](int) P2P_LAMBDA { *flag = found; });
  }

  // Whether any value has all these exponent bits set.
  template <class Word>
  P2P_INLINE bool has_exponent(Word mask) const {
    const Byte* words = dense_tensor();
    const auto exponent = [=](int i) P2P_LAMBDA { return static_cast<Word>(load<Word>(words, i) & mask); };
    return team_.template extent<Word>(n_, exponent).hi == mask;
  }

  // Both reductions add in member order, and write `out` last, so that it may be one of the parts.
  P2P_INLINE void reduce(Byte* out) const { block_.format == kNative ? reduce_native(out) : reduce_coded(out); }

  P2P_INLINE Real weight_of(int part) const { return static_cast<Real>(job_.parts[part].weight); }

  P2P_INLINE Real total_weight() const {
    double total = 0;
    for (int part = 0; part < job_.part_count; ++part) total += weight_of(part);
    return static_cast<Real>(total);
  }

  // This peer's own part is what the others would see of it, so that the mean doesn't depend on who computes it.
  P2P_STEP const Byte* wire_of(int part) const {
    if (const Byte* wire = job_.parts[part].wire) return wire + block_.wire;
    if (is_lossless()) return dense_tensor();
    encode_lossy(read_tensor(), space_->packed);
    return space_->packed;
  }

  P2P_STEP void reduce_native(Byte* out) const {
    if (job_.part_count <= kGroup) return add_group<true, true>(0, out);
    add_group<true, false>(0, out);
    int first = kGroup;
    for (; first + kGroup < job_.part_count; first += kGroup) add_group<false, false>(first, out);
    add_group<false, true>(first, out);
  }

  // Adds several parts in registers; a short group repeats its first part with no weight. Each mean is clamped between
  // its least and greatest input. So rounding can't make it overflow, and what all members agree on comes back exactly.
  template <bool kOpens, bool kCloses>
  P2P_INLINE void add_group(int first, Byte* out) const {
    Group group = {};
    for (int g = 0; g < kGroup; ++g) {
      const bool exists = first + g < job_.part_count;
      group.wires[g] = exists ? wire_of(first + g) : group.wires[0];
      group.weights[g] = exists ? weight_of(first + g) : 0;
    }
    Workspace<Real>* space = space_;
    const Real total = kCloses ? total_weight() : 1;
    team_.each(n_, [=](int i) P2P_LAMBDA {
      const Real x = load<Real>(group.wires[0], i);
      Real sum = kOpens ? group.weights[0] * x : space->sum[i] + group.weights[0] * x;
      Real lo = kOpens ? x : at_most(space->lo[i], x), hi = kOpens ? x : at_least(space->hi[i], x);
      P2P_UNROLL
      for (int g = 1; g < kGroup; ++g) {
        const Real next = load<Real>(group.wires[g], i);
        sum += group.weights[g] * next;
        lo = at_most(lo, next);
        hi = at_least(hi, next);
      }
      if (kCloses) return store(out, i, clamp(sum / total, lo, hi));
      space->sum[i] = sum;
      space->lo[i] = lo;
      space->hi[i] = hi;
    });
  }

  // These formats round far more coarsely than the sum does, so they need at most one clamp for the whole block.
  P2P_STEP void reduce_coded(Byte* out) const {
    Real* sum = space_->sum;
    team_.each(n_, [=](int i) P2P_LAMBDA { sum[i] = Real(-0.0); });
    const Real total = total_weight();
    const bool divides_last = header_values(block_.format) == 0;  // slower, but exact for small integers
    const auto add = [=](int i, Real value) P2P_LAMBDA { sum[i] += value; };
    Extent<Real> bounds = {INFINITY, -INFINITY};
    for (int part = 0; part < job_.part_count; ++part) {
      const Real weight = divides_last ? weight_of(part) : weight_of(part) / total;
      const Extent<Real> more = decode_each(block_.format, wire_of(part), weight, add);
      bounds = {at_most(bounds.lo, more.lo), at_least(bounds.hi, more.hi)};
    }
    if (divides_last) {
      team_.each(n_, [=](int i) P2P_LAMBDA { sum[i] /= total; });
    } else {
      team_.each(n_, [=](int i) P2P_LAMBDA { sum[i] = clamp(sum[i], bounds.lo, bounds.hi); });
    }
    is_lossless() ? narrow(block_.dtype, Values<Real>(sum), out) : encode_lossy(Values<Real>(sum), out);
  }

  P2P_STEP void apply(const Byte* wire) const {
    if (job_.alpha == 1 && is_lossless()) return scatter(wire);
    if (job_.alpha == 1 && is_plain_array()) {
      decode(block_.format, wire, reinterpret_cast<Real*>(contiguous_start()));
      return;
    }
    Values<Real> result = decode(block_.format, wire, space_->sum);
    if (job_.alpha != 1) {
      const Values<Real> mean = result, x = read_tensor();
      const Real alpha = static_cast<Real>(job_.alpha), limit = largest(block_.dtype);
      Real* moved = space_->lo;
      team_.each(n_, [=](int i) P2P_LAMBDA { moved[i] = blend(x[i], mean[i], alpha, limit); });
      result = Values<Real>(moved);
    }
    if (block_.dtype == kNative) return scatter(result.bytes);
    narrow(block_.dtype, result, space_->packed);
    scatter(space_->packed);
  }

  P2P_INLINE Values<Real> read_tensor() const { return decode(block_.dtype, dense_tensor(), space_->values); }

  P2P_INLINE const Byte* dense_tensor() const {
    if (view_.rank == 0) return contiguous_start();
    Byte* dense = block_.dtype == kNative ? reinterpret_cast<Byte*>(space_->values) : space_->packed;
    gather(dense);
    return dense;
  }

  P2P_STEP void gather(Byte* to) const { block_.dtype == kNative ? gather_as<Key>(to) : gather_as<uint16_t>(to); }

  P2P_STEP void scatter(const Byte* from) const {
    block_.dtype == kNative ? scatter_as<Key>(from) : scatter_as<uint16_t>(from);
  }

  template <class Word>
  P2P_INLINE void gather_as(Byte* to) const {
    const Byte *data = view_.data, *start = contiguous_start();
    if (view_.rank == 0) return team_.each(n_, [=](int i) P2P_LAMBDA { store(to, i, load<Word>(start, i)); });
    team_.each_strided(job_.views.dims + view_.dim, view_.rank, block_.first, n_,
                       [=](int i, int64_t offset) P2P_LAMBDA { store(to, i, load<Word>(data + offset)); });
  }

  template <class Word>
  P2P_INLINE void scatter_as(const Byte* from) const {
    const Views views = job_.views;
    const View view = view_;
    if (view.rank == 0 && view.shadow_count == 0) {
      Byte* start = contiguous_start();
      return team_.each(n_, [=](int i) P2P_LAMBDA { store(start, i, load<Word>(from, i)); });
    }
    const Dim line = {view.span / int64_t{sizeof(Word)}, sizeof(Word)};
    team_.each_strided(view.rank ? views.dims + view.dim : &line, at_least(view.rank, 1), block_.first, n_,
                       [=](int i, int64_t offset) P2P_LAMBDA {
                         Byte* address = view.data + offset;
                         if (!is_shadowed(views, view, address)) store(address, 0, load<Word>(from, i));
                       });
  }

  // The values, either where they lie or in `x`.
  P2P_STEP Values<Real> decode(Format format, const Byte* wire, Real* x) const {
    if (format == kNative) return Values<Real>(wire);
    decode_each(format, wire, 1, [=](int i, Real value) P2P_LAMBDA { x[i] = value; });
    return Values<Real>(x);
  }

  template <class F>
  P2P_INLINE Extent<Real> decode_each(Format format, const Byte* wire, Real weight, F take) const {
    switch (format) {
      case Format::kScaled16:
        return Scaled16<Real>::decode(team_, wire, n_, weight, take);
      case Format::kUniform8:
        return Uniform8<Real>::decode(team_, wire, n_, weight, take);
      case Format::kQuantile8:
        return Quantile8<Real>::decode(team_, wire, n_, weight, take, &space_->quantile);
      case Format::kBlockwise8:
        return Blockwise8<Real>::decode(team_, wire, n_, weight, take);
      case Format::kBlockwise4:
        return Blockwise4<Real>::decode(team_, wire, n_, weight, take, &space_->nibbles);
      case Format::kFloat16:
        team_.read_halves(wire, n_, [=](int i, float half) P2P_LAMBDA { take(i, weight * half); });
        return {-INFINITY, INFINITY};
      default:
        team_.each(n_, [=](int i) P2P_LAMBDA { take(i, weight * from_bfloat(load<uint16_t>(wire, i))); });
        return {-INFINITY, INFINITY};
    }
  }

  P2P_STEP void encode_lossy(Values<Real> x, Byte* wire) const {
    switch (block_.format) {
      case Format::kScaled16:
        return Scaled16<Real>::encode(team_, x, n_, wire);
      case Format::kUniform8:
        return Uniform8<Real>::encode(team_, x, n_, wire);
      case Format::kQuantile8:
        return Quantile8<Real>::encode(team_, x, n_, wire, &space_->quantile);
      case Format::kBlockwise8:
        return Blockwise8<Real>::encode(team_, x, n_, wire);
      case Format::kBlockwise4:
        return Blockwise4<Real>::encode(team_, x, n_, wire, &space_->nibbles);
      default:
        // fp16's largest value would round up in bf16, to one that fp16 can't hold.
        return narrow(block_.format, x, wire,
                      block_.dtype == Format::kFloat16 ? kBFloatBelowHalfMax : largest(block_.format));
    }
  }

  P2P_STEP void narrow(Format format, Values<Real> x, Byte* to, Real limit = INFINITY) const {
    const auto value = [=](int i) P2P_LAMBDA { return static_cast<float>(clamp(x[i], -limit, limit)); };
    if (format == Format::kFloat16) return team_.write_halves(to, n_, value);
    team_.each(n_, [=](int i) P2P_LAMBDA { store(to, i, to_bfloat(value(i))); });
  }

  const Team team_;
  Workspace<Real>* const space_;
  const Job& job_;
  const Block block_;
  const View view_;
  const int n_;
};

// `Team` must be private to the calling file, so that each variant gets its own copy of the steps.
template <class Team>
P2P_INLINE void run_block(const Team& team, AnyWorkspace* space, const Job& job, const Block& block, int index) {
  if (block.dtype == Format::kFloat64) {
    BlockKernel<Team, double>(team, &space->twice, job, block).run(index);
  } else {
    BlockKernel<Team, float>(team, &space->single, job, block).run(index);
  }
}

}  // namespace p2pavg
