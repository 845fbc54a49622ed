// Integer formats for an instruction set with short sums, where widening a sum costs as much as a product.
//
// A group's products are summed in two halves of 16 bits. Inputs are scaled by the root mean square of a
// half, and that of the weights is bounded too, so by Cauchy-Schwarz each sum fits.
#pragma once

#include "kernels/integer_formats.h"

namespace prefold::PREFOLD_ISA {

// Four of a group's vectors make one vector of bytes, whose lanes are steps. The first two feed the low half
// of a short sum, and the last two the high half.
struct HalvedGroup {
  static constexpr int kVectors = kGroup / kLanes, kSteps = kGroup / 4;
  Floats values[kVectors];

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

  // Of the larger half. It is not finite unless all the values are.
  PREFOLD_INLINE float rms() const {
    Floats squares[2] = {splat(1e-36f), splat(1e-36f)};  // stands for any that underflow
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) squares[v / 2 % 2] = fma(values[v], values[v], squares[v / 2 % 2]);
    // As bits, a NaN is the largest.
    const uint32_t larger = std::max(as<uint32_t>(sum_of(squares[0])), as<uint32_t>(sum_of(squares[1])));
    return std::sqrt(as<float>(larger) * (2.f / kGroup));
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

// The multiplication wants unsigned weights.
constexpr int kShortOffset = 128;

// Weights and inputs are both rotated, which keeps their dot product and spreads an outlier over its group.
// That wins back the precision that the smaller range loses.
struct ShortInt8Codes {
  static constexpr bool kRotates = true;
  // Rounding adds at most 0.5, and 32 * 31.5 * 31.5 is below 2^15. A lone outlier becomes 64 values of one
  // size, so a whole number keeps it exact.
  static constexpr int kWeightRms = 31, kInputRms = 31;
  using Stored = uint32_t[HalvedGroup::kSteps][kPanel];

  static float encode(HalvedGroup group, int column, Stored& out) {
    group.rotate();
    Floats peaks{};
    for (const Floats& x : group.values) peaks = max(peaks, abs(x));
    const float scale = std::max(group.rms() / kWeightRms, max_of(peaks) / 127);
    uint32_t steps[HalvedGroup::kSteps];
    group.round_to_bytes(scale, steps);
    for (int step = 0; step < HalvedGroup::kSteps; ++step)
      out[step][column] = steps[step] ^ each_byte(kShortOffset);
    return scale / kGroup;  // rotation lengthened both sides
  }

  static PREFOLD_INLINE Ints decode(const Stored& stored, int step, int vector) {
    return read<Ints>(stored[step] + vector * kLanes);
  }
};

// Close to a third of `kByteLevels`.
constexpr std::array kShortLevels = {-42, -33, -26, -20, -15, -11, -7, -3, 0, 4, 8, 12, 17, 22, 29, 38};

// Not rotated, since that made four bits no more precise.
struct ShortInt4Codes : UnevenCodes<kShortLevels, kShortOffset> {
  static constexpr bool kRotates = false;
  static constexpr int kInputRms = 23;  // 32 * 42 * 23.5 is below 2^15

  static float encode(const HalvedGroup& group, int column, Stored& out) {
    float by_step[kGroup];
    for (int k = 0; k < kGroup; ++k) by_step[k] = group.values[k / 4 / kLanes * 4 + k % 4][k / 4 % kLanes];
    return UnevenCodes::encode(by_step, column, out);
  }
};

using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));

template <class Vector>
PREFOLD_INLINE Vector add_halves(Vector a, Vector b) {
  return as<Vector>(as<Halves>(a) + as<Halves>(b));
}

struct ShortInputs {
  uint32_t steps[kTileRows][HalvedGroup::kSteps];
  float scales[kTileRows];
  int32_t starts[kTileRows];  // two halves, which cancel the weights' offset
};

template <class Codes>
struct ShortFormat {
  using Inputs = ShortInputs;
  static constexpr int kRows = kTileRows;
  static constexpr int kSteps = 4;  // of the prefetcher

  struct Weights {
    typename Codes::Stored codes;
    float scales[kPanel];
  };

  static void pack_weights(const float* values, int column, Weights& out) {
    out.scales[column] = Codes::encode(HalvedGroup(values), column, out.codes);
  }

  static PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) {
    HalvedGroup group(values);
    if constexpr (Codes::kRotates) group.rotate();
    // The sum of a pair of products saturates, so its inputs may add up to only 127 once they are rounded.
    Floats pairs{};
    PREFOLD_UNROLL
    for (int v = 0; v < HalvedGroup::kVectors; v += 2)
      pairs = max(pairs, abs(group.values[v]) + abs(group.values[v + 1]));
    out.scales[row] = std::max(group.rms() * (1.f / Codes::kInputRms), max_of(pairs) * (1.f / 126));
    group.round_to_bytes(out.scales[row], out.steps[row]);

    Ints offsets{};
    for (int step = 0; step < HalvedGroup::kSteps; step += kLanes)
      offsets =
          dot_small(offsets, splat(as<int32_t>(each_byte(kShortOffset))), read<Ints>(out.steps[row] + step));
    out.starts[row] = as<int32_t>(reduce(as<Floats>(-as<Halves>(offsets)), add_halves<Floats>));
  }

  template <int kCount>
  PREFOLD_NOINLINE static void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                        Floats* totals, Prefetcher next) {
    for (int group = 0; group < groups; ++group) {
      const Inputs& tile = inputs[group];
      next.begin_group();
      Ints sums[kCount][kTileVectors];
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat(tile.starts[r]);
      }
      PREFOLD_UNROLL
      for (int step = 0; step < HalvedGroup::kSteps; ++step) {
        if (step % (HalvedGroup::kSteps / kSteps) == 0) next.advance();
        Ints w[kTileVectors];
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) w[v] = Codes::decode(weights[group].codes, step, v);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) add_products(sums[r], w, splat(read<int32_t>(tile.steps[r] + step)));
      }
      asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats weight_scales = load(weights[group].scales + v * kLanes);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const auto dot = __builtin_convertvector(widen_small(sums[r][v]), Floats);
          Floats& total = totals[r * kTileVectors + v];
          total = fma(dot, weight_scales * tile.scales[r], total);
        }
      }
    }
  }

 private:
  // With the multiplications side by side, Zen 3 sends fewer additions to their ports.
  static PREFOLD_INLINE void add_products(Ints* sums, const Ints* weights, Ints inputs) {
    Ints products[kTileVectors];
    PREFOLD_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      products[v] = dot_small(Ints{}, weights[v], inputs);
      keep_in_order(products[v]);
    }
    PREFOLD_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      sums[v] = add_halves(sums[v], products[v]);
      keep_in_order(sums[v]);
    }
  }
};

using ShortInt8 = ShortFormat<ShortInt8Codes>;

struct ShortInt4 : ShortFormat<ShortInt4Codes> {
  using Wide = ShortInt8;

  static PREFOLD_INLINE void widen(const Weights& __restrict from, Wide::Weights& __restrict to) {
    PREFOLD_UNROLL
    for (int step = 0; step < HalvedGroup::kSteps; ++step) {
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        write(to.codes[step] + v * kLanes, ShortInt4Codes::decode(from.codes, step, v));
    }
    std::memcpy(to.scales, from.scales, sizeof to.scales);
  }
};

}  // namespace prefold::PREFOLD_ISA
