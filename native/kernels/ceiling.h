// Loops that do nothing but multiply, or nothing but read. Benchmarks hold the kernels against their rates.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

// Enough independent sums to hide the latency on every processor, and few enough to stay in registers.
constexpr int kCeilingSums = kTileRows * kTileVectors;

template <class Vector, class Operation>
int64_t repeat(int64_t rounds, const Operation& operation) {
  volatile int unknown = 1;
  Vector sums[kCeilingSums];
  for (Vector& sum : sums) sum = as<Vector>(splat(static_cast<float>(unknown)));
  const auto factor = as<Vector>(splat(0.5f * static_cast<float>(unknown)));
  for (int64_t round = 0; round < rounds; ++round) {
    PREFOLD_UNROLL
    for (Vector& sum : sums) sum = operation(sum, factor);
  }
  Bits total{};
  PREFOLD_UNROLL
  for (const Vector& sum : sums) total ^= as<Bits>(sum);
  unknown = as<int>(sum_of(as<Floats>(total)));
  return 2 * rounds * kCeilingSums * kLanes;
}

// Returns the operations done. Each sum is also an operand, so the compiler cannot hoist a product.
inline int64_t multiply_only(Format format, int64_t rounds) {
  if (format <= Format::bfloat16)
    return repeat<Floats>(rounds, [](Floats x, Floats y) { return fma(x, y, y); });
  if (format == Format::int16)
    return 2 * repeat<Ints>(rounds, [](Ints x, Ints y) { return dot_shorts(x, y, x); });
  if (format >= Format::int8_short)
    return 4 * repeat<Ints>(rounds, [](Ints x, Ints y) { return dot_small(x, y, x); });
  return 4 * repeat<Ints>(rounds, [](Ints x, Ints y) { return dot_bytes(x, y, x); });
}

inline void read_only(std::span<const std::byte> bytes) {
  constexpr size_t kLine = 64, kAhead = 32 << 10;
  uint64_t total = 0;
  for (size_t at = 0; at + kLine <= bytes.size(); at += kLine) {
    __builtin_prefetch(&bytes[std::min(at + kAhead, bytes.size() - 1)], 0, 2);
    total ^= read<uint64_t>(&bytes[at]);
  }
  [[maybe_unused]] volatile uint64_t used = total;
}

}  // namespace prefold::PREFOLD_ISA
