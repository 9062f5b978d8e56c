// Arithmetic on single values, shared by every CPU variant and by CUDA.
//
// It uses only operations that IEEE 754 rounds exactly, so with contraction off all of them give the same bits.
// Choices are written as selects, which compilers can vectorise.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

// Forced inlining also keeps the linker from handing one variant's AVX2 copy of a function to another variant.
// A step is big enough to be a function of its own.
#ifdef __CUDACC__
#define P2P_INLINE __host__ __device__ __forceinline__
#define P2P_STEP __host__ __device__ __noinline__
#else
#define P2P_INLINE inline __attribute__((always_inline))
#define P2P_STEP __attribute__((noinline))
#endif

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The wire format is little-endian, and tensors are sent as they lie in memory."
#endif

namespace p2pavg {

using Byte = unsigned char;

// Wire data has no alignment. A GPU splits such an access into bytes, so it first tries the direct way.
template <class T>
P2P_INLINE T load(const Byte* base, int64_t index = 0) {
#ifdef __CUDA_ARCH__
  if (reinterpret_cast<uintptr_t>(base) % sizeof(T) == 0) return reinterpret_cast<const T*>(base)[index];
#endif
  T value;
  memcpy(&value, base + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
P2P_INLINE void store(Byte* base, int64_t index, T value) {
#ifdef __CUDA_ARCH__
  if (reinterpret_cast<uintptr_t>(base) % sizeof(T) == 0) {
    reinterpret_cast<T*>(base)[index] = value;
    return;
  }
#endif
  memcpy(base + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

template <class To, class From>
P2P_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class Real>
struct Traits;

template <>
struct Traits<float> {
  using Key = int32_t;
  static constexpr Key kMagnitude = 0x7fffffff, kExponent = 0x7f800000;
  static constexpr float kMax = 0x1.fffffep127f;
};

template <>
struct Traits<double> {
  using Key = int64_t;
  static constexpr Key kMagnitude = 0x7fffffffffffffff, kExponent = 0x7ff0000000000000;
  static constexpr double kMax = 0x1.fffffffffffffp1023;
};

template <class Real>
using KeyOf = typename Traits<Real>::Key;

constexpr float kHalfMax = 65504.0f;
constexpr float kBFloatMax = 0x1.fep127f;
constexpr float kBFloatBelowHalfMax = 65280.0f;

// These three pass on a NaN in their first argument.
template <class T>
P2P_INLINE T at_most(T x, T limit) {
  return limit < x ? limit : x;
}

template <class T>
P2P_INLINE T at_least(T x, T limit) {
  return limit > x ? limit : x;
}

template <class T>
P2P_INLINE T clamp(T x, T lo, T hi) {
  return at_most(at_least(x, lo), hi);
}

P2P_INLINE float magnitude(float x) { return fabsf(x); }
P2P_INLINE double magnitude(double x) { return fabs(x); }
P2P_INLINE float with_sign(float x, float sign) { return copysignf(x, sign); }
P2P_INLINE double with_sign(double x, double sign) { return copysign(x, sign); }
P2P_INLINE float square_root(float x) { return sqrtf(x); }
P2P_INLINE double square_root(double x) { return sqrt(x); }

template <class Real>
P2P_INLINE bool is_finite(Real x) {
  return magnitude(x) <= Traits<Real>::kMax;
}

// The nearest integer to a value in [-128, 256), ties to even, modulo 256. The addition leaves it in the lowest bits,
// and unlike a cast it is defined for every input.
template <class Real>
P2P_INLINE Byte nearest(Real x) {
  return static_cast<Byte>(bit_cast<KeyOf<Real>>(x + Real(sizeof(Real) == 8 ? 0x1.8p52 : 0x1.8p23)));
}

// Keys are integers that sort like the values. Their order is total, even over zeros and NaNs, so a minimum doesn't
// depend on the order in which it is taken.
template <class Real>
P2P_INLINE KeyOf<Real> to_key(Real x) {
  const auto bits = bit_cast<KeyOf<Real>>(x);
  return bits ^ ((bits >> (8 * sizeof(Real) - 1)) & Traits<Real>::kMagnitude);
}

template <class Real>
P2P_INLINE Real from_key(KeyOf<Real> key) {
  return bit_cast<Real>(to_key(bit_cast<Real>(key)));
}

template <class Real>
P2P_INLINE Real power_of_two_below(Real x) {
  return bit_cast<Real>(bit_cast<KeyOf<Real>>(x) & Traits<Real>::kExponent);
}

P2P_INLINE float from_half(uint16_t half) {
  const int32_t size = half & 0x7fff;
  const int32_t normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
  const int32_t subnormal = bit_cast<int32_t>(static_cast<float>(size) * 0x1p-24f);
  return bit_cast<float>(static_cast<uint32_t>(size < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
}

P2P_INLINE uint16_t to_half(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const int32_t size = bits & 0x7fffffff;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000;
  const int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const int32_t finite = size < 0x38800000 ? subnormal : at_most(normal, 0x7c00);
  return static_cast<uint16_t>((size > 0x7f800000 ? 0x7e00 : finite) | (bits >> 16 & 0x8000));
}

P2P_INLINE float from_bfloat(uint16_t bfloat) { return bit_cast<float>(uint32_t{bfloat} << 16); }

P2P_INLINE uint16_t to_bfloat(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return static_cast<uint16_t>((x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// x + alpha * (mean - x), kept within ±limit if x is finite.
template <class Real>
P2P_INLINE Real blend(Real x, Real mean, Real alpha, Real limit) {
  const Real gap = mean - x;
  const Real result = is_finite(gap) ? x + alpha * gap : (1 - alpha) * x + alpha * mean;
  return is_finite(x) ? clamp(result, -limit, limit) : x;
}

}  // namespace p2pavg
