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
  using Key = KeyOf<Real>;

  P2P_INLINE bool is_lossless() const { return block_.format == block_.dtype; }
  P2P_INLINE Byte* contiguous_start() const { return view_.data + block_.first * value_bytes(block_.dtype); }
  P2P_INLINE static Byte* bytes(Real* array) { return reinterpret_cast<Byte*>(array); }

  P2P_INLINE static Real largest(Format dtype) {
    return dtype == Format::kFloat16 ? kHalfMax : dtype == Format::kBFloat16 ? kBFloatMax : Traits<Real>::kMax;
  }

  P2P_STEP void check(Byte* flag) const {
    const Values<Real> x = read_tensor();
    const auto sizes = team_.template extent<Key>(n_, [=](int i) P2P_LAMBDA { return bit_cast<Key>(magnitude(x[i])); });
    team_.each(1, [=](int) P2P_LAMBDA { *flag = sizes.hi >= Traits<Real>::kExponent; });
  }

  // The mean is clamped between the least and the greatest input. So rounding can't make it overflow, and values on
  // which all members agree come back exactly. `out` is written last, and may be one of the parts.
  P2P_STEP void reduce(Byte* out) const {
    Real *sum = space_->sum, *lo = space_->lo, *hi = space_->hi;
    double total = 0;
    for (int p = 0; p < job_.part_count; ++p) {
      const Part part = job_.parts[p];
      const Values<Real> x = part.wire ? decode(block_.format, part.wire + block_.wire, space_->values) : own_part();
      const Real weight = static_cast<Real>(part.weight);
      total += weight;
      if (p == 0) {
        team_.each(n_, [=](int i) P2P_LAMBDA {
          const Real value = x[i];
          sum[i] = weight * value, lo[i] = value, hi[i] = value;
        });
      } else {
        team_.each(n_, [=](int i) P2P_LAMBDA {
          const Real value = x[i], so_far = sum[i], least = lo[i], most = hi[i];
          sum[i] = so_far + weight * value, lo[i] = at_most(least, value), hi[i] = at_least(most, value);
        });
      }
    }
    const Real divisor = static_cast<Real>(total);
    Byte* mean = block_.format == kNative ? out : bytes(space_->values);
    team_.each(n_, [=](int i) P2P_LAMBDA { store(mean, i, clamp(sum[i] / divisor, lo[i], hi[i])); });
    if (mean == out) return;
    is_lossless() ? narrow(block_.dtype, Values<Real>(mean), out) : encode_lossy(Values<Real>(mean), out);
  }

  // What the others would see of this peer's values, so that the mean doesn't depend on who computes it.
  P2P_INLINE Values<Real> own_part() const {
    const Values<Real> x = read_tensor();
    if (is_lossless()) return x;
    encode_lossy(x, space_->packed);
    return decode(block_.format, space_->packed, space_->values);
  }

  P2P_STEP void apply(const Byte* wire) const {
    if (job_.alpha == 1 && is_lossless()) return scatter(wire);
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

  P2P_STEP Values<Real> read_tensor() const {
    if (view_.rank == 0) return decode(block_.dtype, contiguous_start(), space_->values);
    Byte* dense = block_.dtype == kNative ? bytes(space_->values) : space_->packed;
    gather(dense);
    return decode(block_.dtype, dense, space_->values);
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
    switch (format) {
      case Format::kFloat32:
      case Format::kFloat64:
        return Values<Real>(wire);
      case Format::kFloat16:
        team_.read_halves(wire, n_, [=](int i, float value) P2P_LAMBDA { x[i] = value; });
        break;
      case Format::kBFloat16:
        team_.each(n_, [=](int i) P2P_LAMBDA { x[i] = from_bfloat(load<uint16_t>(wire, i)); });
        break;
      case Format::kScaled16:
        Scaled16<Real>::decode(team_, wire, n_, x);
        break;
      case Format::kUniform8:
        Uniform8<Real>::decode(team_, wire, n_, x);
        break;
      case Format::kQuantile8:
        Quantile8<Real>::decode(team_, wire, n_, x, &space_->quantile);
        break;
      case Format::kBlockwise8:
        Blockwise8<Real>::decode(team_, wire, n_, x);
        break;
    }
    return Values<Real>(x);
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
