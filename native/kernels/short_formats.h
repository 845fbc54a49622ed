// Byte formats for an instruction set with short sums, where widening a sum costs as much as a product.
//
// A group's products are summed in two halves of 16 bits. Inputs are scaled by the root mean square of a
// half, and that of the weights is bounded too, so by Cauchy-Schwarz each sum fits.
#pragma once

#include "kernels/halved_group.h"

namespace prefold::PREFOLD_ISA {

// The product of such bytes. The multiplication wants unsigned weights, so they are stored with an offset.
struct ShortSums {
  static constexpr int kRows = kTileRows;
  static constexpr int kSteps = HalvedGroup::kSteps;

  struct Weights {
    uint32_t steps[kSteps][kPanel];
    float scales[kPanel];
  };
  struct Inputs {
    uint32_t steps[kRows][kSteps];
    float scales[kRows];
    int32_t starts[kRows];  // cancel the weights' offset

    PREFOLD_INLINE void put(int row, const HalvedGroup& group, float scale, int weight_offset) {
      scales[row] = scale;
      group.round_to_bytes(scale, steps[row]);
      Ints offsets{};
      for (int step = 0; step < kSteps; step += kLanes)
        offsets =
            dot_small(offsets, splat(as<int32_t>(each_byte(weight_offset))), read<Ints>(steps[row] + step));
      starts[row] = start_against(offsets);
    }
  };

  template <int kCount, class Tile>
  PREFOLD_NOINLINE static void multiply(const Tile* inputs, const Weights* weights, int groups,
                                        Floats* totals, Prefetcher next) {
    // A few rows wait for memory, which is faster when asked evenly. Many have no time for so many requests.
    constexpr int kEvery = kCount < kRows ? 1 : 4, kUnrolled = kCount < kRows ? 2 : kSteps;
    next = next.in_fewer_steps(kSteps, kEvery);
    for (int group = 0; group < groups; ++group) {
      const Inputs& tile = inputs[group];
      next.begin_group();
      SmallSums sums[kCount][kTileVectors];
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = as<SmallSums>(splat(tile.starts[r]));
      }
#pragma GCC unroll 1
      for (int first = 0; first < kSteps; first += kUnrolled) {
        PREFOLD_UNROLL
        for (int offset = 0; offset < kUnrolled; ++offset) {
          const int step = first + offset;
          if (offset % kEvery == 0) next.advance();
          Ints w[kTileVectors];
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) w[v] = read<Ints>(weights[group].steps[step] + v * kLanes);
          PREFOLD_UNROLL
          for (int r = 0; r < kCount; ++r)
            add_small_products(sums[r], w, splat(read<int32_t>(tile.steps[r] + step)));
        }
      }
      asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats weight_scales = load(weights[group].scales + v * kLanes);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const auto dot = __builtin_convertvector(widen_small(as<Ints>(sums[r][v])), Floats);
          Floats& total = totals[r * kTileVectors + v];
          total = fma(dot, weight_scales * tile.scales[r], total);
        }
      }
    }
  }
};

// Weights and inputs are both rotated, which keeps their dot product and spreads an outlier over its group.
// That wins back the precision that the smaller range loses.
struct ShortInt8 : ShortSums {
  // Rounding adds at most 0.5, and 32 * 31.5 * 31.5 is below 2^15. A lone outlier becomes 64 values of one
  // size, so a whole number keeps it exact.
  static constexpr int kRms = 31, kOffset = 128;

  static void pack_weights(const float* values, int column, Weights& out) {
    HalvedGroup group(values);
    group.rotate();
    const float scale = std::max(HalfSquares(group).rms() / kRms, max_of(group.peaks()) / 127);
    uint32_t steps[kSteps];
    group.round_to_bytes(scale, steps);
    for (int step = 0; step < kSteps; ++step) out.steps[step][column] = steps[step] ^ each_byte(kOffset);
    out.scales[column] = scale / kGroup;  // rotation lengthened both sides
  }

  static PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) {
    HalvedGroup group(values);
    group.rotate();
    // The sum of a pair of products saturates, so its inputs may add up to only 127 once they are rounded.
    Floats pairs{};
    PREFOLD_UNROLL
    for (int v = 0; v < HalvedGroup::kVectors; v += 2)
      pairs = max(pairs, abs(group.values[v]) + abs(group.values[v + 1]));
    out.put(row, group, std::max(HalfSquares(group).rms() * (1.f / kRms), max_of(pairs) * (1.f / 126)),
            kOffset);
  }
};

}  // namespace prefold::PREFOLD_ISA
