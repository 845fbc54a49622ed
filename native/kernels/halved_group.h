// Rounds a group of numbers to the bytes of short sums, which add up its products in two halves of 16 bits.
#pragma once

#include "kernels/integer_formats.h"

namespace prefold::PREFOLD_ISA {

// The sums of `dot_small`, as numbers that wrap.
using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));
using SmallSums = std::conditional_t<kHasShortSums, Halves, Bits>;

// For one row of a tile. With the multiplications side by side, Zen 3 sends fewer additions to their ports.
PREFOLD_INLINE void add_small_products(SmallSums* sums, const Ints* weights, Ints inputs) {
  SmallSums products[kTileVectors];
  PREFOLD_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    products[v] = as<SmallSums>(dot_small(kHasShortSums ? Ints{} : as<Ints>(sums[v]), weights[v], inputs));
    keep_in_order(products[v]);
  }
  PREFOLD_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    sums[v] = kHasShortSums ? sums[v] + products[v] : products[v];
    keep_in_order(sums[v]);
  }
}

// Where a sum starts, so that those of all these lanes are taken off it.
PREFOLD_INLINE int32_t start_against(Ints sums) {
  const auto add = [](Floats a, Floats b) { return as<Floats>(as<SmallSums>(a) + as<SmallSums>(b)); };
  return as<int32_t>(reduce(as<Floats>(-as<SmallSums>(sums)), add));
}

// One of the four signed bytes of each lane.
PREFOLD_INLINE Floats floats_of_byte(Ints bytes, int byte) {
  return __builtin_convertvector(as<Ints>(as<Bits>(bytes) << (24 - 8 * byte)) >> 24, Floats);
}

// Four of a group's vectors make one vector of bytes, whose lanes are steps. The first two feed the low half
// of a short sum, and the last two the high half.
struct HalvedGroup {
  static constexpr int kVectors = kGroup / kLanes, kSteps = kGroup / 4;
  Floats values[kVectors];

  // Which of the group's inputs a byte of a step is.
  static constexpr int input_at(int step, int byte) {
    return (step / kLanes * 4 + byte) * kLanes + step % kLanes;
  }

  HalvedGroup() = default;
  PREFOLD_INLINE explicit HalvedGroup(const void* from) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = load(static_cast<const float*>(from) + v * kLanes);
  }

  // A Hadamard transform, which makes the group 8 times as long.
  PREFOLD_INLINE void rotate() {
    PREFOLD_UNROLL
    for (Floats& x : values) x = mix_lanes(x, std::make_index_sequence<kLanes>{});
    PREFOLD_UNROLL
    for (int distance = 1; distance < kVectors; distance *= 2) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v & distance) continue;
        const Floats a = values[v], b = values[v + distance];
        values[v] = a + b;
        values[v + distance] = a - b;
      }
    }
  }

  PREFOLD_INLINE Floats peaks() const {
    Floats result = abs(values[0]);
    PREFOLD_UNROLL
    for (int v = 1; v < kVectors; ++v) result = max(result, abs(values[v]));
    return result;
  }

  PREFOLD_INLINE void round_to_bytes(float scale, uint32_t* steps) const {
    const Floats factor = splat(1 / scale);
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; v += 4) {
      Bits bytes{};
      PREFOLD_UNROLL
      for (int i = 0; i < 4; ++i)
        bytes |= (as<Bits>(fma(values[v + i], factor, splat(kRounder))) & 255) << 8 * i;
      write(steps + v / 4 * kLanes, bytes);
    }
  }

 private:
  template <int kDistance = 1, size_t... kLane>
  static PREFOLD_INLINE Floats mix_lanes(Floats x, std::index_sequence<kLane...> lanes) {
    x = fma(x, Floats{(kLane & kDistance ? -1.f : 1.f)...}, swap_lanes<kDistance>(x, lanes));
    if constexpr (2 * kDistance < kLanes) return mix_lanes<2 * kDistance>(x, lanes);
    return x;
  }
};

// Of one group, or of several that are summed together.
class HalfSquares {
 public:
  HalfSquares() = default;
  PREFOLD_INLINE explicit HalfSquares(const HalvedGroup& group) { add(group); }

  PREFOLD_INLINE void add(const HalvedGroup& group) {
    PREFOLD_UNROLL
    for (int v = 0; v < HalvedGroup::kVectors; ++v)
      halves_[v / 2 % 2] = fma(group.values[v], group.values[v], halves_[v / 2 % 2]);
  }

  // Of the larger half. It is not finite unless all the values are.
  PREFOLD_INLINE float rms(int groups = 1) const {
    // As bits, a NaN is the largest.
    const uint32_t larger = std::max(as<uint32_t>(sum_of(halves_[0])), as<uint32_t>(sum_of(halves_[1])));
    return std::sqrt(as<float>(larger) * (2.f / static_cast<float>(groups * kGroup)));
  }

 private:
  Floats halves_[2] = {splat(1e-36f), splat(1e-36f)};  // stands for any that underflow
};

}  // namespace prefold::PREFOLD_ISA
