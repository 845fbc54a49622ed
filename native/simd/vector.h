// The vector layer: one instruction set's header, and what can be written once on top of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include PREFOLD_ISA_HEADER

namespace prefold::PREFOLD_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Calls body with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
PREFOLD_INLINE void with_constant(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

PREFOLD_INLINE Floats load(const float* from) { return read<Floats>(from); }
PREFOLD_INLINE void store(float* to, Floats x) { write(to, x); }

// Adds factors[r * stride] times vector(v) to each sums[r][v]. The shorter side is loaded first. Holding an
// operand past its last product stops the compiler from moving a sum into its register, and then spilling.
template <int kRows, int kVectors, class Vector>
PREFOLD_INLINE void add_products(Floats (&sums)[kRows][kVectors], const float* factors, ptrdiff_t stride,
                                 const Vector& vector) {
  constexpr bool kHoldsRows = kRows < kVectors;
  constexpr int kHeld = std::min(kRows, kVectors), kOthers = std::max(kRows, kVectors);
  Floats held[kHeld];
  PREFOLD_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = kHoldsRows ? splat(factors[i * stride]) : vector(i);
  PREFOLD_UNROLL
  for (int j = 0; j < kOthers; ++j) {
    Floats other = kHoldsRows ? vector(j) : splat(factors[j * stride]);
    PREFOLD_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      Floats& sum = kHoldsRows ? sums[i][j] : sums[j][i];
      sum = fma(other, held[i], sum);
      keep_in_order(sum);
    }
    keep_in_order(other);
  }
  PREFOLD_UNROLL
  for (int i = 0; i < kHeld; ++i) keep_in_order(held[i]);
}

template <class T>
PREFOLD_INLINE Ints load_integers(const T* from) {
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  const auto narrow = read<Narrow>(from);
  return [&]<size_t... kLane>(std::index_sequence<kLane...>)
             PREFOLD_INLINE_LAMBDA { return Ints{narrow[kLane]...}; }(std::make_index_sequence<kLanes>{});
}

// `dot_bytes` with the same four inputs in every lane.
template <class Word>
PREFOLD_INLINE Ints dot_same_bytes(Ints sums, Ints weights, Word inputs) {
  return dot_bytes(sums, weights, splat(inputs));
}

// For the end of a row: these touch only the first `count` lanes' memory.
PREFOLD_INLINE Floats load_some(const float* from, int count, float filler) {
  if (count >= kLanes) return load(from);
  Floats x = splat(filler);
  for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
  return x;
}

PREFOLD_INLINE void store_some(float* to, int count, Floats x) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// Both give b when either is NaN.
PREFOLD_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
PREFOLD_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
PREFOLD_INLINE Floats abs(Floats x) { return as<Floats>(as<Bits>(x) & 0x7fffffff); }

template <int kDistance, size_t... kLane>
PREFOLD_INLINE Floats swap_lanes(Floats x, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class Combine>
PREFOLD_INLINE float reduce(Floats x, const Combine& combine) {
  x = combine(x, swap_lanes<kDistance>(x, std::make_index_sequence<kLanes>{}));
  if constexpr (kDistance > 1) return reduce<kDistance / 2>(x, combine);
  return x[0];
}

PREFOLD_INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
PREFOLD_INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this leaves a small number's nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

PREFOLD_INLINE Ints nearest(Floats x) { return as<Ints>(as<Bits>(x + kRounder) - as<uint32_t>(kRounder)); }

constexpr float kLog2E = 1.44269504f;

// For x up to 127, within 3 units in the last place. NaN stays NaN. Below -86 it gives exactly zero, which
// masks keys and keeps slow subnormal numbers out of the products that follow.
PREFOLD_INLINE Floats exp2(Floats x) {
  const Floats rounded = x + (kRounder + 127);
  const Floats rest = x - (rounded - (kRounder + 127));
  Floats series = splat(1.32647269e-03f);  // a minimax fit on [-0.5, 0.5]
  for (const float term : {9.67151266e-03f, 5.55073374e-02f, 2.40222421e-01f, 6.93146978e-01f, 1.f})
    series = fma(series, rest, splat(term));
  return x < -86.f ? Floats{} : series * as<Floats>(as<Bits>(rounded) << 23);
}

PREFOLD_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

PREFOLD_INLINE Floats silu(Floats x) { return x / (1.f + exp2(min(splat(127.f), x * -kLog2E))); }

// Near zero the form with exp would cancel, so the Taylor series takes over. NaN stays NaN.
PREFOLD_INLINE Floats tanh(Floats x) {
  Floats series = splat(62.f / 2835);
  for (const float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fma(series, x * x, splat(term));
  return abs(x) < 0.3f ? x * series : 1.f - 2.f / (1.f + exp2(min(splat(127.f), x * (2 * kLog2E))));
}

// What RMS norm multiplies a row by, before its weights.
inline float inverse_rms(const float* row, int width, float epsilon) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_some(row + i, width - i, 0);
    squares = fma(x, x, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + epsilon);
}

}  // namespace prefold::PREFOLD_ISA
