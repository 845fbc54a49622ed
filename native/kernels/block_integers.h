// The product of a quantised matrix with inputs that are rounded to bytes.
//
// A span's integer sum is exact, and the spans are added in order, so the bits do not depend on the tile.
#pragma once

#include "kernels/block_reader.h"
#include "kernels/halved_group.h"

namespace prefold::PREFOLD_ISA {

// Inputs rounded as the int8 format rounds them, with what each span of blocks needs besides.
struct SpanFormat {
  static constexpr int kRows = kIntegerTileRows, kSteps = kGroup / kStep / 2;
  static constexpr int kRunsSteps = kGroup / kStep;  // of the prefetcher, in `multiply_runs`
  static_assert(kFewRows <= kRows);

  struct Inputs {
    int8_t values[kRows][kGroup];
    float scales[kRows];
    int32_t starts[kGroup / kLeastBlock][kRows];  // cancel the weights' centre
    float sums[kGroup / kLeastBlock][kRows];      // multiply the offsets
  };

  struct Stretch {
    const std::byte* codes;
    int groups;
    const PanelFloats *scales, *offsets;  // the second may be null
  };

  bool small;
  int span, centre;

  PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) const {
    Ints rounded[kGroup / kLanes];
    out.scales[row] = round_group(values, 127, rounded);
    const auto wide = read<std::array<int32_t, kGroup>>(rounded);
    for (int k = 0; k < kGroup; ++k) out.values[row][k] = static_cast<int8_t>(wide[k]);

    // For each step, the sums of all the steps of its least block.
    int32_t totals[kGroup / kStep], centred[kGroup / kStep];
    const Ints ones = splat(int32_t{each_byte(1)}), centres = ones * (small ? centre : 0);
    for (int step = 0; step < kGroup / kStep; step += kLanes) {
      const auto x = read<Ints>(out.values[row] + step * kStep);
      write(totals + step, sum_fours(widen_small(dot_small(Ints{}, ones, x))));
      write(centred + step, sum_fours(as<SmallSums>(dot_small(Ints{}, centres, x))));
    }
    for (int index = 0; index * span < kGroup; ++index) {
      int total = 0;
      SmallSums start{};
      for (int k = index * span; k < (index + 1) * span; k += kLeastBlock) {
        total += totals[k / kStep];
        start -= as<SmallSums>(splat(centred[k / kStep]));
      }
      out.starts[index][row] = small ? as<Ints>(start)[0] : -centre * total;
      out.sums[index][row] = static_cast<float>(total);
    }
  }

  // Bytes need no unpacking, so one loop serves spans of any length.
  template <bool kSmall, int kCount, class Dots = OrdinaryDots>
  PREFOLD_NOINLINE static void multiply_bytes(const Inputs* inputs, const Stretch stretch, int span,
                                              Floats* totals, Prefetcher next) {
    constexpr auto kFlipped = static_cast<int32_t>(each_byte(Dots::kOffset ^ kByteOffset));
    const auto* steps = reinterpret_cast<const uint32_t (*)[kPanel]>(stretch.codes);
    for (int group = 0, number = 0; group < stretch.groups; ++group) {
      next.begin_group();
      for (int k = 0, index = 0; k < kGroup; ++index, ++number) {
        Tile<kSmall, kCount, Dots> tile(inputs[group], index);
        const int end = k + span;
        do {
          PREFOLD_UNROLL
          for (int step = 0; step < kLeastBlock / kStep; ++step, ++steps, k += kStep) {
            if (step % 2 == 0) next.advance();
            tile.add_step(k, [&](int v) { return read<Ints>(*steps + v * kLanes) ^ kFlipped; });
          }
        } while (k < end);
        asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
        tile.finish(stretch, number, totals);
      }
    }
  }

  // For a few rows, which would not repay the widening of the codes.
  template <class R, int kSpan, int kCount>
  PREFOLD_NOINLINE static void multiply_runs(const Inputs* inputs, const Stretch& given, Floats* totals,
                                             Prefetcher next) {
    const Stretch stretch = given;
    constexpr int kSpans = kGroup / kSpan, kSpanSteps = kSpan / kStep;
    const auto* runs = reinterpret_cast<const R*>(stretch.codes);
    for (int group = 0; group < stretch.groups; ++group, runs += kGroupRuns) {
      next.begin_group();
      PREFOLD_UNROLL
      for (int index = 0; index < kSpans; ++index) {
        Tile<true, kCount> tile(inputs[group], index);
        PREFOLD_UNROLL
        for (int offset = 0; offset < kSpanSteps; ++offset) {
          const int step = index * kSpanSteps + offset;
          next.advance();
          tile.add_step(step * kStep,
                        [&](int v) { return runs[step / kRunSteps].get(step % kRunSteps, v, nullptr); });
        }
        asm volatile("" ::: "memory");
        tile.finish(stretch, group * kSpans + index, totals);
      }
    }
  }

 private:
  // Each lane gets the sum of the four that it is among.
  template <class Vector>
  static PREFOLD_INLINE Vector sum_fours(Vector x) {
    constexpr std::make_index_sequence<kLanes> kAll;
    x += as<Vector>(swap_lanes<1>(as<Floats>(x), kAll));
    return x + as<Vector>(swap_lanes<2>(as<Floats>(x), kAll));
  }

  // The integer sums of one span, in registers.
  template <bool kSmall, int kCount, class Dots = OrdinaryDots>
  struct Tile {
    const Inputs& inputs;
    int index;
    static constexpr bool kIsShort = kSmall && kHasShortSums;
    using Sums = std::conditional_t<kIsShort, SmallSums, Ints>;
    Sums sums[kCount][kTileVectors];

    PREFOLD_INLINE Tile(const Inputs& group, int span_index) : inputs(group), index(span_index) {
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = as<Sums>(splat(inputs.starts[index][r]));
      }
    }

    template <class Weights>
    PREFOLD_INLINE void add_step(int place, const Weights& weights) {
      Ints w[kTileVectors];
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) w[v] = weights(v);
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const auto x = read<int32_t>(inputs.values[r] + place);
        if constexpr (kIsShort) {
          add_small_products(sums[r], w, splat(x));
        } else {
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = Dots::bytes(sums[r][v], w[v], x);
            keep_in_order(sums[r][v]);
          }
        }
      }
    }

    PREFOLD_INLINE void finish(const Stretch& stretch, int number, Floats* totals) const {
      stretch.offsets ? add_to<true>(totals, stretch.scales[number], stretch.offsets[number])
                      : add_to<false>(totals, stretch.scales[number], nullptr);
    }

    template <bool kOffsets>
    PREFOLD_INLINE void add_to(Floats* __restrict totals, const Floats* scales, const Floats* offsets) const {
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Floats scale = splat(inputs.scales[r]), sum = splat(inputs.sums[index][r]);
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const auto dot = __builtin_convertvector(
              kSmall ? widen_small(as<Ints>(sums[r][v])) : as<Ints>(sums[r][v]), Floats);
          const Floats product = kOffsets ? fma(dot, scales[v], sum * offsets[v]) : dot * scales[v];
          totals[r * kTileVectors + v] = fma(product, scale, totals[r * kTileVectors + v]);
        }
      }
    }
  };
};

// Multiplies the codes themselves by inputs rounded to bytes. `Dots` serve the codes that are not small.
template <class Dots>
struct IntegerBlocks : BlockReader {
  using F = SpanFormat;
  static constexpr int kStretch = std::max<int>(kWidenedBytes / (kSlab * kPanel), 1) * kSlabGroups;
  F format{small, span, small ? centre : Dots::kOffset};

  using BlockReader::BlockReader;

  PREFOLD_NOINLINE void multiply(int panel, const Tiles<F>& band) const {
    const auto multiply_few = [&]<class R, int kSpan>(std::type_identity<R>,
                                                      std::integral_constant<int, kSpan>) {
      with_constant<kFewRows>(
          band.rows, [&](auto rows) { multiply_runs(panel, band, F::multiply_runs<R, kSpan, rows()>); });
    };
    if (band.rows <= kFewRows && with_common_run(multiply_few)) return;

    SpanScales<kStretch> spans;
    ByteRun runs[kStretch * kGroupRuns];
    // A lone tile may read the codes where they lie, and those are contiguous only within a slab.
    const bool is_lone = band.rows <= F::kRows;
    const int length = is_lone ? kSlabGroups : kStretch;
    for (int group = 0; group < groups; group += length) {
      const int count = std::min(length, groups - group);
      const std::byte* from = slab(panel, group);
      for (int within = 0; within < count; within += kSlabGroups) {
        const int first = within * kGroup / span;
        widen_centred_scales(from + bytes_of(within), spans.scales + first, spans.offsets + first);
      }
      F::Stretch stretch{from + header_bytes, count, spans.scales, adds_offsets() ? spans.offsets : nullptr};
      if (!is_lone || stored_bits(blocks.levels.bits) < 8) {
        for (int within = 0; within < count; within += kSlabGroups)
          widen_codes(from + bytes_of(within) + header_bytes, std::min(kSlabGroups, count - within),
                      runs + within * kGroupRuns);
        stretch.codes = reinterpret_cast<std::byte*>(runs);
      }
      band.for_each(group, count, from + bytes_of(kStretch), ceil_div(bytes_of(count), count),
                    [&](auto rows, auto* x, Floats* sums, auto next) {
                      small ? F::multiply_bytes<true, rows()>(x, stretch, span, sums, next)
                            : F::multiply_bytes<!kHasShortSums, rows(), Dots>(x, stretch, span, sums, next);
                    });
    }
  }

 private:
  static constexpr size_t kAheadBytes = 16 << 10;  // how far a lone tile prefetches
  using RunsKernel = void (*)(const F::Inputs*, const F::Stretch&, Floats*, Prefetcher);

  bool adds_offsets() const { return has_offsets() || base != 0; }

  PREFOLD_NOINLINE void multiply_runs(int panel, const Tiles<F>& band, RunsKernel kernel) const {
    SpanScales<kSlabGroups> spans;
    const size_t slab_bytes = bytes_of(kSlabGroups);
    const std::byte* from = slab(panel, 0);
    F::Stretch stretch{nullptr, 0, spans.scales, adds_offsets() ? spans.offsets : nullptr};
    for (int group = 0; group < groups; group += kSlabGroups, from += slab_bytes) {
      widen_centred_scales(from, spans.scales, spans.offsets);
      stretch.codes = from + header_bytes;
      stretch.groups = std::min(kSlabGroups, groups - group);
      const Prefetcher next(reinterpret_cast<uintptr_t>(from) + kAheadBytes, slab_bytes / kSlabGroups,
                            F::kRunsSteps);
      kernel(band.inputs + group, stretch, band.sums, next);
    }
  }

  // Only the layouts in wide use have a kernel that reads their runs, since each is slow to compile.
  template <class Body>
  bool with_common_run(const Body& body) const {
    const auto run_if = [&](bool matches, auto run, auto length) {
      if (matches && span == length) body(run, length);
      return matches && span == length;
    };
    constexpr std::integral_constant<int, kRun> kWhole;
    constexpr std::integral_constant<int, kLeastBlock> kHalf;
    const int bits = blocks.levels.kind == Levels::integers ? blocks.levels.bits : 0;
    return run_if(bits == 4, std::type_identity<Run<4>>{}, kWhole) ||
           run_if(bits == 5, std::type_identity<Run<5>>{}, kWhole) ||
           run_if(bits == 6, std::type_identity<Run<6>>{}, kHalf);
  }

  // The products are of bytes less their centre, so the base moves into the offsets.
  void widen_centred_scales(const std::byte* slab, PanelFloats* to_scales, PanelFloats* to_offsets) const {
    widen_scales(slab, to_scales, to_offsets);
    if (base == 0) return;
    const bool adds = has_offsets();
    const Floats bases = splat(static_cast<float>(base));
    for (int index = 0, count = kSlab / span; index < count; ++index) {
      for (int v = 0; v < kTileVectors; ++v)
        to_offsets[index][v] = fma(to_scales[index][v], bases, adds ? to_offsets[index][v] : Floats{});
    }
  }
};

}  // namespace prefold::PREFOLD_ISA
