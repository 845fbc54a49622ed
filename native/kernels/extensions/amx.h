// The integer formats for AMX, whose one instruction multiplies a whole group of 16 rows by 16 columns.
// The weights are packed as AVX-512 packs them, and a few rows still use its product.
#pragma once

#include "kernels/ceiling.h"
#include "kernels/integer_formats.h"
#include "simd/amx.h"

namespace prefold::PREFOLD_ISA {

struct AmxDots : OrdinaryDots {
  static constexpr int kRows = amx::kRegisterRows;
};

struct AmxInt8 : IntegerFormat<Int8Codes, AmxDots> {
  template <int kCount>
  static PREFOLD_INLINE void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                      Floats* totals, Prefetcher next) {
    if constexpr (kCount <= kIntegerTileRows) {
      IntegerFormat::multiply<kCount>(inputs, weights, groups, totals, next);
    } else {
      multiply_in_registers(kCount, inputs, weights, groups, totals, next);
    }
  }

  // Register v sums the panel's vector v. Its sums are stored two products later and scaled after two more,
  // so that nothing waits for what has just begun.
  PREFOLD_NOINLINE static void multiply_in_registers(int rows, const Inputs* inputs, const Weights* weights,
                                                     int groups, Floats* totals, Prefetcher& next) {
    constexpr int kInputs = kTileVectors, kWeights = kInputs + 1;
    alignas(64) Ints sums[kTileVectors][kRows];
    amx::configure();
    for (int group = 0; group <= groups; ++group) {
      const bool multiplies = group < groups, scales = group > 0;
      if (multiplies) {
        next.begin_group();
        amx::load<kInputs>(inputs[group].values, kGroup);
      }
      const auto advance = [&]<int kVector>() PREFOLD_INLINE_LAMBDA {
        if (multiplies) {
          for (int step = 0; step < kSteps / kTileVectors; ++step) next.advance();
          const auto& codes = weights[group].codes;
          amx::zero<kVector>();
          amx::load<kWeights + kVector % 2>(codes[0] + kVector * kLanes, sizeof codes[0]);
          amx::multiply<kVector, kInputs, kWeights + kVector % 2>();
        }
        if (kVector < 2 ? scales : multiplies) amx::store<kVector ^ 2>(sums[kVector ^ 2], sizeof(Ints));
        if (scales) {
          const Floats weight_scales = load(weights[group - 1].scales + kVector * kLanes);
          add_scaled(rows, sums[kVector], inputs[group - 1], weight_scales, totals + kVector);
        }
      };
      [&]<int... kVector>(std::integer_sequence<int, kVector...>) PREFOLD_INLINE_LAMBDA {
        (advance.template operator()<kVector>(), ...);
      }(std::make_integer_sequence<int, kTileVectors>{});
    }
  }

 private:
  static_assert(kTileVectors == 4 && kGroup == sizeof(Ints));

  static PREFOLD_INLINE void add_scaled(int rows, const Ints* sums, const Inputs& tile, Floats weight_scales,
                                        Floats* totals) {
    PREFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r > kIntegerTileRows && r == rows) break;
      const auto dots = __builtin_convertvector(sums[r] + tile.starts[r], Floats);
      totals[r * kTileVectors] = fma(dots, weight_scales * tile.scales[r], totals[r * kTileVectors]);
    }
  }
};

struct AmxInt4 : Widening<IntegerFormat<Int4Codes, AmxDots>, AmxInt8> {
  // For a band of one tile.
  template <int kCount>
  static PREFOLD_INLINE void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                      Floats* totals, Prefetcher next) {
    if constexpr (kCount <= kIntegerTileRows) {
      IntegerFormat::multiply<kCount>(inputs, weights, groups, totals, next);
    } else {
      widen_and_multiply(kCount, inputs, weights, groups, totals, next);
    }
  }

 private:
  PREFOLD_NOINLINE static void widen_and_multiply(int rows, const Inputs* inputs, const Weights* weights,
                                                  int groups, Floats* totals, Prefetcher next) {
    constexpr int kMostGroups = 4;
    alignas(64) Wide::Weights wide[kMostGroups];
    for (int group = 0; group < groups; group += kMostGroups) {
      const int count = std::min(kMostGroups, groups - group);
      for (int i = 0; i < count; ++i) widen(weights[group + i], wide[i]);
      Wide::multiply_in_registers(rows, inputs + group, wide, count, totals, next);
    }
  }
};

struct Extension {
  static constexpr std::string_view kName = "amx";
  using Dots = OrdinaryDots;
  using Int16 = IntegerFormat<Int16Codes>;
  using Int8 = AmxInt8;
  using Int4 = AmxInt4;

  static int64_t multiply_only(Format format, int64_t rounds) {
    if (format == Format::int16) return PREFOLD_ISA::multiply_only(format, rounds);
    amx::configure();
    for (int64_t round = 0; round < rounds; ++round) {
      amx::multiply<0, 4, 5>();
      amx::multiply<1, 4, 5>();
      amx::multiply<2, 4, 5>();
      amx::multiply<3, 4, 5>();
    }
    return 2 * rounds * 4 * amx::kRegisterRows * kLanes * kGroup;
  }
};

}  // namespace prefold::PREFOLD_ISA
