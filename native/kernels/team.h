// A team is whatever works on one block: a CPU thread with its vector unit, or a block of GPU threads.
//
// Every member of a team makes the same calls. `each` may run its iterations in any order, so they must not depend on
// each other, and when it returns all that they wrote is visible to the whole team.
#pragma once

#include "kernels/job.h"

#ifdef __CUDACC__
#define P2P_LAMBDA
#define P2P_INDEPENDENT
#define P2P_UNROLL
#define P2P_ROLLED _Pragma("unroll 1")  // unrolling every loop only makes nvcc slow
#else
#define P2P_ROLLED
#define P2P_UNROLL _Pragma("GCC unroll 16")
#define P2P_LAMBDA __attribute__((always_inline))
#ifdef __clang__
#define P2P_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define P2P_INDEPENDENT _Pragma("GCC ivdep")
#endif
#endif

namespace p2pavg {

template <class T>
struct Extent {
  T lo, hi;
};

P2P_INLINE int64_t offset_of(const Dim* dims, int rank, int64_t index) {
  int64_t offset = 0;
  for (int d = rank - 1; d > 0; --d) {
    offset += index % dims[d].size * dims[d].stride;
    index /= dims[d].size;
  }
  return offset + index * dims[0].stride;
}

// Half-precision arrays, for a team that has no instructions for them.
template <class Team>
struct SoftwareHalves {
  template <class F>
  P2P_INLINE void read_halves(const Byte* from, int n, F take) const {
    static_cast<const Team*>(this)->each(n, [=](int i) P2P_LAMBDA { take(i, from_half(load<uint16_t>(from, i))); });
  }

  template <class F>
  P2P_INLINE void write_halves(Byte* to, int n, F give) const {
    static_cast<const Team*>(this)->each(n, [=](int i) P2P_LAMBDA { store(to, i, to_half(give(i))); });
  }
};

// Asks for the memory of a group of the next block's values, if that follows these. It may be anybody's, or nobody's.
template <class Real>
P2P_INLINE void prefetch_next_block([[maybe_unused]] const Byte* values, [[maybe_unused]] int group) {
#ifndef __CUDACC__
  constexpr uintptr_t kLineBytes = 64, kGroupBytes = kGroupValues * sizeof(Real);
  const uintptr_t start = reinterpret_cast<uintptr_t>(values) + kBlockValues * sizeof(Real) + group * kGroupBytes;
  for (uintptr_t at = 0; at < kGroupBytes; at += kLineBytes) __builtin_prefetch(reinterpret_cast<void*>(start + at));
#endif
}

struct SerialTeam : SoftwareHalves<SerialTeam> {
  template <class F>
  P2P_INLINE void each(int n, F step) const {
    P2P_INDEPENDENT
    for (int i = 0; i < n; ++i) step(i);
  }

  // Calls step(i, prepare(group of i)). Whole groups have a loop of fixed length, which needs no remainder.
  template <class P, class F>
  P2P_INLINE void each_in_groups(int n, P prepare, F step) const {
    for (int first = 0; first < n; first += kGroupValues) {
      const auto prepared = prepare(first / kGroupValues);
      const auto offset_step = [=](int i) P2P_LAMBDA { step(first + i, prepared); };
      first + kGroupValues <= n ? each(kGroupValues, offset_step) : each(n - first, offset_step);
    }
  }

  // Calls step(i, byte offset) for the values `first + i` of a strided tensor.
  template <class F>
  P2P_INLINE void each_strided(const Dim* dims, int rank, int64_t first, int n, F step) const {
    const Dim row = dims[rank - 1];
    for (int i = 0; i < n;) {
      int64_t offset = offset_of(dims, rank, first + i);
      const int end = static_cast<int>(at_most<int64_t>(n, i + row.size - (first + i) % row.size));
      for (; i < end; ++i, offset += row.stride) step(i, offset);
    }
  }

  template <class Key, class F>
  P2P_INLINE Extent<Key> extent(int n, F key) const {
    Key lo = key(0), hi = lo;
    for (int i = 0; i < n; ++i) {
      lo = at_most(lo, key(i));
      hi = at_least(hi, key(i));
    }
    return {lo, hi};
  }
};

// `Threads` has kCount (a power of two), rank() and a barrier, sync().
template <class Threads>
struct ParallelTeam : SoftwareHalves<ParallelTeam<Threads>> {
  Threads threads;
  Extent<int64_t>* extents;  // shared, one for each thread

  P2P_INLINE ParallelTeam(Threads threads, Extent<int64_t>* extents) : threads(threads), extents(extents) {}

  // The first barrier lets slower threads finish reading what this call may overwrite.
  template <class F>
  P2P_INLINE void each(int n, F step) const {
    threads.sync();
    P2P_ROLLED
    for (int i = threads.rank(); i < n; i += Threads::kCount) step(i);
    threads.sync();
  }

  template <class P, class F>
  P2P_INLINE void each_in_groups(int n, P prepare, F step) const {
    each(n, [=](int i) P2P_LAMBDA { step(i, prepare(i / kGroupValues)); });
  }

  template <class F>
  P2P_INLINE void each_strided(const Dim* dims, int rank, int64_t first, int n, F step) const {
    each(n, [=](int i) P2P_LAMBDA { step(i, offset_of(dims, rank, first + i)); });
  }

  template <class Key, class F>
  P2P_INLINE Extent<Key> extent(int n, F key) const {
    Extent<int64_t>* all = extents;
    each(Threads::kCount, [=](int thread) P2P_LAMBDA {
      Key lo = key(0), hi = lo;
      P2P_ROLLED
      for (int i = thread; i < n; i += Threads::kCount) {
        lo = at_most(lo, key(i));
        hi = at_least(hi, key(i));
      }
      all[thread] = {lo, hi};
    });
    for (int half = Threads::kCount / 2; half > 0; half /= 2) {
      each(half, [=](int i) P2P_LAMBDA {
        all[i] = {at_most(all[i].lo, all[i + half].lo), at_least(all[i].hi, all[i + half].hi)};
      });
    }
    return {static_cast<Key>(all[0].lo), static_cast<Key>(all[0].hi)};
  }
};

}  // namespace p2pavg
