// Matrix formats that round weights and inputs to integers, with a scale for each group of each.
//
// A group's integer sum is exact, and the groups are added in order, so the bits do not depend on the tile.
#pragma once

#include <array>

#include "kernels/dots.h"
#include "kernels/float_formats.h"

namespace prefold::PREFOLD_ISA {

constexpr uint32_t each_byte(uint32_t byte) { return byte * 0x01010101; }

// Rounds a group to integers within `limit` and returns their scale, which is NaN unless all are finite.
PREFOLD_INLINE float round_group(const Floats* values, float limit, Ints* rounded) {
  // As integers, magnitudes keep their order and a NaN is the largest of all.
  const auto larger = [](Floats a, Floats b) { return as<Ints>(a) > as<Ints>(b) ? a : b; };
  Floats peaks = abs(values[0]);
  for (int v = 1; v < kGroup / kLanes; ++v) peaks = larger(peaks, abs(values[v]));
  const float peak = reduce(peaks, larger);
  const float factor = limit / (peak > 1e-30f ? peak : 1e-30f);
  const Ints finite = splat(peak < kInfinity ? -1 : 0);
  for (int v = 0; v < kGroup / kLanes; ++v) rounded[v] = nearest(values[v] * factor) & finite;
  return peak * (1 / limit) + (peak - peak);
}

// Codes say how one width of weight is chosen, stored and read. A step holds kDepth consecutive inputs of
// each column.
template <class Number, int kWeightLimit, int kWeightOffset, int kStepDepth>
struct EvenCodes {
  using Input = Number;
  static constexpr int kDepth = kStepDepth, kOffset = kWeightOffset;
  using Stored = Number[kGroup / kDepth][kPanel][kDepth];

  static float encode(const float* values, int column, Stored& out) {
    Floats vectors[kGroup / kLanes];
    Ints rounded[kGroup / kLanes];
    std::memcpy(vectors, values, sizeof vectors);
    const float scale = round_group(vectors, kWeightLimit, rounded);
    for (int k = 0; k < kGroup; ++k) {
      out[k / kDepth][column][k % kDepth] = static_cast<Number>(rounded[k / kLanes][k % kLanes] + kOffset);
    }
    return scale;
  }

  static PREFOLD_INLINE Ints decode(const Stored& stored, int step, int vector) {
    return read<Ints>(stored[step] + vector * sizeof(Ints) / sizeof stored[0][0]);
  }
};

// 64 * 4095 * 8191 is just below 2^31.
struct Int16Codes : EvenCodes<int16_t, 4095, 0, 2> {
  static constexpr int kInputLimit = 8191;
};

template <int kOffset, int kDepth = 4>
struct ByteCodes : EvenCodes<int8_t, 127, kOffset, kDepth> {
  static constexpr int kInputLimit = 127;
};

using Int8Codes = ByteCodes<kByteOffset>;

// Four bits pick one of 16 bytes. Weights are bell-shaped, so the levels crowd near zero. The scale's sign
// puts a group's peak on the side that has one more level.
template <std::array<int, 16> kLevels, int kWeightOffset, int kStepDepth = 4>
struct UnevenCodes {
  using Input = int8_t;
  static constexpr int kDepth = kStepDepth, kOffset = kWeightOffset;
  using Stored = uint8_t[kGroup / kDepth / 2][kPanel][kDepth];

  static constexpr auto kBytes = [] {
    std::array<uint8_t, 16> bytes{};
    for (int code = 0; code < 16; ++code) bytes[code] = static_cast<uint8_t>(kLevels[code] + kOffset);
    return bytes;
  }();

  struct Fit {
    float scale, gain;  // the squared error is a constant minus the gain
    Ints codes[kGroup / kLanes];
  };

  static Fit fit(const float* values, float factor) {
    Fit result;
    Floats products{}, squares{};
    for (int v = 0; v < kGroup / kLanes; ++v) {
      const Floats x = load(values + v * kLanes), target = x * factor;
      Ints codes{};
      PREFOLD_UNROLL
      for (int code = 1; code < 16; ++code)
        codes -= target > 0.5f * static_cast<float>(kLevels[code - 1] + kLevels[code]);
      const Ints bytes = look_up(kBytes.data(), codes) ^ kOffset;
      const auto levels = __builtin_convertvector(as<Ints>(as<Bits>(bytes) << 24) >> 24, Floats);
      products = fma(x, levels, products);
      squares = fma(levels, levels, squares);
      result.codes[v] = codes;
    }
    result.scale = sum_of(products) / std::max(sum_of(squares), 1.f);
    result.gain = result.scale * sum_of(products);
    return result;
  }

  // Tries the peak at several heights, and keeps the one whose least-squares scale fits best.
  static float encode(const float* values, int column, Stored& out) {
    const float peak = *std::max_element(values, values + kGroup,
                                         [](float a, float b) { return std::abs(a) < std::abs(b); });
    const float unit = std::abs(peak) > 1e-30f ? kLevels[0] / 127.f / peak : 0;
    Fit best = fit(values, 127 * unit);
    for (const float height : {106.f, 113.f, 120.f, 134.f, 141.f, 148.f}) {
      if (const Fit other = fit(values, height * unit); other.gain > best.gain) best = other;
    }
    const auto code = [&](int k) { return best.codes[k / kLanes][k % kLanes]; };
    for (int k = 0; k < kGroup; k += 2 * kDepth) {
      for (int i = 0; i < kDepth; ++i) {
        out[k / kDepth / 2][column][i] = static_cast<uint8_t>(code(k + i) | code(k + kDepth + i) << 4);
      }
    }
    return best.scale;
  }

  static PREFOLD_INLINE Ints decode(const Stored& stored, int step, int vector) {
    const auto both = read<Bits>(stored[step / 2] + vector * sizeof(Bits) / kDepth);
    return look_up(kBytes.data(), as<Ints>((step % 2 ? both >> 4 : both) & 0x0f0f0f0f));
  }
};

constexpr std::array kByteLevels = {-127, -100, -79, -62, -47, -34, -22, -11, 0, 11, 23, 36, 50, 67, 87, 113};

template <int kOffset, int kDepth = 4>
struct NibbleCodes : UnevenCodes<kByteLevels, kOffset, kDepth> {
  static constexpr int kInputLimit = 127;
};

using Int4Codes = NibbleCodes<kByteOffset>;

template <class Input, int kRows>
struct IntegerInputs {
  Input values[kRows][kGroup];
  float scales[kRows];
  int32_t starts[kRows];  // cancels the weights' offset
};

template <class WeightCodes, class Dots = OrdinaryDots>
struct IntegerFormat {
  using Codes = WeightCodes;
  using Input = typename Codes::Input;
  static constexpr int kRows = Dots::kRows;
  static constexpr int kSteps = kGroup / Codes::kDepth;

  struct Weights {
    typename Codes::Stored codes;
    float scales[kPanel];
  };
  using Inputs = IntegerInputs<Input, kRows>;

  static void pack_weights(const float* values, int column, Weights& out) {
    out.scales[column] = Codes::encode(values, column, out.codes);
  }

  static PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) {
    typedef Input Narrow __attribute__((vector_size(kLanes * sizeof(Input))));
    Ints rounded[kGroup / kLanes], total{};
    out.scales[row] = round_group(values, Codes::kInputLimit, rounded);
    for (int v = 0; v < kGroup / kLanes; ++v) {
      write(out.values[row] + v * kLanes, __builtin_convertvector(rounded[v], Narrow));
      total += rounded[v];
    }
    if constexpr (Codes::kOffset != 0) {
      out.starts[row] =
          -Codes::kOffset * static_cast<int32_t>(sum_of(__builtin_convertvector(total, Floats)));
    }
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
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat(Codes::kOffset ? tile.starts[r] : 0);
      }
      const auto add_step = [&](int step) PREFOLD_INLINE_LAMBDA {
        next.advance();
        Ints w[kTileVectors];
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) w[v] = Codes::decode(weights[group].codes, step, v);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const auto x = read<int32_t>(tile.values[r] + step * Codes::kDepth);
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] =
                sizeof(Input) == 1 ? Dots::bytes(sums[r][v], w[v], x) : Dots::shorts(sums[r][v], w[v], x);
            if constexpr (Dots::kUnrolls) keep_in_order(sums[r][v]);
          }
        }
      };
      if constexpr (Dots::kUnrolls) {
        PREFOLD_UNROLL
        for (int step = 0; step < kSteps; ++step) add_step(step);
      } else {
#pragma GCC unroll 2
        for (int step = 0; step < kSteps; ++step) add_step(step);
      }
      asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
      // Read once: for all that the compiler knows, each store to the totals changes the scales.
      Floats weight_scales[kTileVectors];
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) weight_scales[v] = load(weights[group].scales + v * kLanes);
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Floats input_scale = splat(tile.scales[r]);
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          Floats& total = totals[r * kTileVectors + v];
          total = fma(__builtin_convertvector(sums[r][v], Floats), weight_scales[v] * input_scale, total);
        }
      }
    }
  }
};

// A format of four bits that a tall band decodes once, to a format of bytes.
template <class Narrow, class Bytes>
struct Widening : Narrow {
  using Wide = Bytes;

  static PREFOLD_INLINE void widen(const typename Narrow::Weights& __restrict from,
                                   typename Wide::Weights& __restrict to) {
    constexpr int kVectors = sizeof to.codes[0] / sizeof(Ints);
#pragma GCC unroll 2
    for (int step = 0; step < Narrow::kSteps; ++step) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        write(to.codes[step] + v * kPanel / kVectors, Narrow::Codes::decode(from.codes, step, v));
    }
    std::memcpy(to.scales, from.scales, sizeof to.scales);
  }
};

}  // namespace prefold::PREFOLD_ISA
