// The integer formats for I8MM, whose one instruction multiplies two rows by two columns, 8 inputs deep.
#pragma once

#include "kernels/ceiling.h"
#include "kernels/integer_formats.h"
#include "simd/i8mm.h"

namespace prefold::PREFOLD_ISA {

// Two neighbouring rows fill a vector, of their inputs or of their scales.
struct PairInputs {
  // 32 registers: 24 sums, 3 of inputs and 2 of weights.
  static constexpr int kRows = 6, kDepth = 8;
  int8_t values[kGroup / kDepth][kRows][kDepth];
  float scales[kRows][2];
};

template <class PairCodes>
struct PairFormat : IntegerFormat<PairCodes> {
  using Codes = PairCodes;
  using Inputs = PairInputs;
  using Weights = typename IntegerFormat<Codes>::Weights;
  static constexpr int kRows = Inputs::kRows, kColumnPairs = kPanel / 2, kSteps = kGroup / Codes::kDepth;

  static PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) {
    typename IntegerFormat<Codes>::Inputs plain;
    IntegerFormat<Codes>::pack_inputs(values, 0, plain);
    for (int step = 0; step < kSteps; ++step)
      std::copy_n(plain.values[0] + step * Codes::kDepth, Codes::kDepth, out.values[step][row]);
    std::fill_n(out.scales[row], 2, plain.scales[0]);
  }

  template <int kCount>
  PREFOLD_NOINLINE static void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                        Floats* totals, Prefetcher next) {
    constexpr int kPairs = ceil_div(kCount, 2);
    Floats squares[kPairs][kColumnPairs];  // the totals, as two rows by two columns
    for (int r = 0; r < kCount; r += 2) {
      for (int v = 0; v < kTileVectors; ++v) {
        Floats* square = squares[r / 2] + 2 * v;
        const Floats lower = r + 1 < kCount ? totals[(r + 1) * kTileVectors + v] : Floats{};
        trade_halves(totals[r * kTileVectors + v], lower, square[0], square[1]);
      }
    }
    for (int group = 0; group < groups; ++group)
      add_group<kPairs>(inputs[group], weights[group], squares, next);
    for (int r = 0; r < kCount; r += 2) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats* square = squares[r / 2] + 2 * v;
        Floats unused;
        trade_halves(square[0], square[1], totals[r * kTileVectors + v],
                     r + 1 < kCount ? totals[(r + 1) * kTileVectors + v] : unused);
      }
    }
  }

 private:
  static PREFOLD_INLINE void trade_halves(Floats a, Floats b, Floats& firsts, Floats& seconds) {
    firsts = __builtin_shufflevector(a, b, 0, 1, 4, 5);
    seconds = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  }

  template <int kPairs>
  static PREFOLD_INLINE void add_group(const Inputs& tile, const Weights& weights,
                                       Floats (*squares)[kColumnPairs], Prefetcher& next) {
    next.begin_group();
    Ints sums[kPairs][kColumnPairs] = {};
    PREFOLD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      next.advance();
      Ints x[kPairs];
      PREFOLD_UNROLL
      for (int p = 0; p < kPairs; ++p) x[p] = read<Ints>(tile.values[step] + 2 * p);
      PREFOLD_UNROLL
      for (int c = 0; c < kColumnPairs; ++c) {
        const Ints w = Codes::decode(weights.codes, step, c);
        PREFOLD_UNROLL
        for (int p = 0; p < kPairs; ++p) sums[p][c] = i8mm::dot_pairs(sums[p][c], x[p], w);
        if (c % 2) asm volatile("" ::: "memory");  // or GCC reads all the weights first, and spills
      }
    }
    Floats input_scales[kPairs];
    PREFOLD_UNROLL
    for (int p = 0; p < kPairs; ++p) input_scales[p] = read<Floats>(tile.scales + 2 * p);
    PREFOLD_UNROLL
    for (int c = 0; c < kColumnPairs; ++c) {
      const auto weight_scales = as<Floats>(vdupq_n_u64(read<uint64_t>(weights.scales + 2 * c)));
      PREFOLD_UNROLL
      for (int p = 0; p < kPairs; ++p) {
        const auto dots = __builtin_convertvector(sums[p][c], Floats);
        squares[p][c] = fma(dots, weight_scales * input_scales[p], squares[p][c]);
      }
      asm volatile("" : : "r"(squares) : "memory");  // or GCC keeps the totals in registers, and spills
    }
  }
};

struct Extension {
  static constexpr std::string_view kName = "i8mm";
  using Dots = OrdinaryDots;
  using Int16 = IntegerFormat<Int16Codes>;
  using Int8 = PairFormat<ByteCodes<0, PairInputs::kDepth>>;
  using Int4 = Widening<PairFormat<NibbleCodes<0, PairInputs::kDepth>>, Int8>;

  static int64_t multiply_only(Format format, int64_t rounds) {
    if (format == Format::int16) return PREFOLD_ISA::multiply_only(format, rounds);
    return 8 * repeat<Ints>(rounds, [](Ints x, Ints y) { return i8mm::dot_pairs(x, y, y); });
  }
};

}  // namespace prefold::PREFOLD_ISA
