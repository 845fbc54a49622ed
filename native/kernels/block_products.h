// The two products of a quantised matrix: with float inputs, and with inputs rounded to bytes.
//
// Both widen a short stretch of one panel into the first-level cache, and multiply a whole band of rows by
// it. So a layout costs only its widening. Sums run in a fixed order, so the bits do not depend on the band.
#pragma once

#include "kernels/block_packing.h"

namespace prefold::PREFOLD_ISA {

constexpr int kWidenedBytes = 16 << 10;

using PanelFloats = Floats[kTileVectors];

// A span is the inputs whose products are summed as integers, and then scaled.
template <int kGroups>
struct SpanScales {
  PanelFloats scales[kGroups * kGroup / kLeastBlock], offsets[kGroups * kGroup / kLeastBlock];
};

// A slab's numbers at every `step` places, each times the multiplier of its place.
PREFOLD_NOINLINE inline void widen_numbers(const SlabNumbers& stored, const std::byte* slab, int step,
                                           const PanelFloats* multipliers, int multiplier_shift,
                                           PanelFloats* out) {
  const int shift = stored.shift;
  with_numbers(stored.type, slab + stored.start, [&](const auto& numbers) {
    for (int place = 0; place < kSlab; place += step, ++out) {
      for (int v = 0; v < kTileVectors; ++v)
        (*out)[v] =
            numbers((place >> shift) * kPanel + v * kLanes) * multipliers[place >> multiplier_shift][v];
    }
  });
}

// Reads a packed matrix as bytes: a level is (byte - centre + base) * unit.
struct BlockReader : PackedBlocks {
  // A span of small bytes, centred, fits `dot_small`: each half sums span / 2 products with inputs up to 127.
  static constexpr int kMostSmall = 512;

  bool small;
  int span, centre, base = 0;
  uint8_t table[16] = {};

  explicit BlockReader(const Matrix& matrix) : PackedBlocks(matrix) {
    const Levels& levels = blocks.levels;
    int reach = 1 << (stored_bits(levels.bits) - 1);
    if (levels.kind == Levels::table) {
      const auto [low, high] = std::minmax_element(levels.entries.begin(), levels.entries.end());
      reach = std::max(-*low, int{*high});
    }
    small = reach * kLeastBlock <= kMostSmall;
    span = block_places % kRun || (small && reach * kRun > kMostSmall) ? kLeastBlock : kRun;
    centre = small ? reach : kByteOffset;
    if (levels.kind == Levels::integers) {
      const bool is_centred =
          levels.zero >= 0 && std::max(levels.zero, 2 * reach - levels.zero) * span <= kMostSmall;
      is_centred ? centre = levels.zero : base = reach - levels.zero;
    }
    for (int code = 0; code < 16; ++code) table[code] = static_cast<uint8_t>(levels.entries[code] + centre);
  }

  bool has_offsets() const { return offsets.values.type != Number::none; }

  // Of all the spans of a slab.
  void widen_scales(const std::byte* slab, PanelFloats* to_scales, PanelFloats* to_offsets) const {
    widen(scales, slab, blocks.levels.unit, to_scales);
    if (has_offsets()) widen(offsets, slab, 1, to_offsets);
  }

  PREFOLD_NOINLINE void widen_codes(const std::byte* codes, int count, ByteRun* out) const {
    const auto entries = read<std::array<uint8_t, 16>>(table);  // a copy, which no store can change
    with_run(blocks.levels, [&]<class R>(std::type_identity<R>) {
      for (int run = 0; run < count * kGroupRuns; ++run) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          Ints steps[kRunSteps];
          PREFOLD_UNROLL
          for (int step = 0; step < kRunSteps; ++step)
            steps[step] = reinterpret_cast<const R*>(codes)[run].get(step, v, entries.data());
          PREFOLD_UNROLL
          for (int step = 0; step < kRunSteps; ++step) write(out[run].words[step] + v * kLanes, steps[step]);
        }
      }
    });
  }

 private:
  void widen(const SlabScales& stored, const std::byte* slab, float unit, PanelFloats* out) const {
    PanelFloats units, factors[kSlab / kLeastBlock];
    std::fill_n(units, kTileVectors, splat(unit));
    widen_numbers(stored.factors, slab, 1 << stored.factors.shift, &units, kSlabShift, factors);
    widen_numbers(stored.values, slab, span, factors, stored.factors.shift, out);
  }
};

// Dequantises a stretch, and multiplies it as a float32 matrix.
struct FloatBlocks : BlockReader {
  using F = FloatFormat<float>;
  static constexpr int kStretch = std::clamp<int>(kWidenedBytes / sizeof(F::Weights), 1, kSlabGroups);
  F format{};

  using BlockReader::BlockReader;

  PREFOLD_NOINLINE void multiply(int panel, const Tiles<F>& band) const {
    const int bytes = static_cast<int>(bytes_of(kSlabGroups)) / kSlabGroups;
    for_stretches(panel, [&](int group, int count, const F::Weights* weights) {
      const int within = group % kSlabGroups;
      const std::byte* next = slab(panel, std::min(group - within + kSlabGroups, groups));
      band.for_each(group, count, next + within * bytes, bytes,
                    [&](auto rows, auto* x, Floats* sums, auto ahead) {
                      F::multiply<rows()>(x, weights, count, sums, ahead);
                    });
    });
  }

  void dequantise(int output, float* out) const {
    for_stretches(output / kPanel, [&](int group, int count, const F::Weights* weights) {
      for (int k = 0, place = group * kGroup; k < count * kGroup && place < places; ++k, ++place) {
        if (const int input = order ? order[place] : place; input >= 0)
          out[input] = weights[k / kGroup].values[k % kGroup][output % kPanel];
      }
    });
  }

 private:
  template <class Body>
  void for_stretches(int panel, const Body& body) const {
    SpanScales<kSlabGroups> spans;
    ByteRun runs[kStretch * kGroupRuns];
    alignas(Floats) F::Weights weights[kStretch];
    for (int group = 0; group < groups; group += kStretch) {
      const int within = group % kSlabGroups, count = std::min(kStretch, groups - group);
      const std::byte* from = slab(panel, group - within);
      if (within == 0) widen_scales(from, spans.scales, spans.offsets);
      widen_codes(from + header_bytes + within * group_bytes, count, runs);
      blocks.levels.kind == Levels::e4m3 ? widen_weights<true>(runs, spans, within, count, weights)
                                         : widen_weights<false>(runs, spans, within, count, weights);
      body(group, count, weights);
    }
  }

  template <bool kE4m3>
  PREFOLD_NOINLINE void widen_weights(const ByteRun* runs, const SpanScales<kSlabGroups>& spans,
                                      int first_group, int count, F::Weights* out) const {
    // Signed bytes are made unsigned, which a mask can widen.
    const int flip = small || kE4m3 ? 0 : 128 ^ kByteOffset,
              shift = std::countr_zero(static_cast<unsigned>(span));
    const auto zero = static_cast<float>(centre + flip - base);
    const bool adds = has_offsets();
    for (int place = 0; place < count * kGroup; place += kLeastBlock) {
      const auto* from = runs[place / kRun].words + place % kRun / kStep;
      auto* to = out[place / kGroup].values + place % kGroup;
      const int index = (first_group * kGroup + place) >> shift;
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats scale = spans.scales[index][v], offset = adds ? spans.offsets[index][v] : Floats{};
        PREFOLD_UNROLL
        for (int step = 0; step < kLeastBlock / kStep; ++step) {
          const Bits bytes = read<Bits>(from[step] + v * kLanes) ^ each_byte(flip);
          PREFOLD_UNROLL
          for (int k = 0; k < kStep; ++k) {
            const Floats level = kE4m3
                                     ? from_e4m3(bytes >> 8 * k)
                                     : __builtin_convertvector(as<Ints>(bytes >> 8 * k & 255), Floats) - zero;
            store(to[step * kStep + k] + v * kLanes, fma(level, scale, offset));
          }
        }
      }
    }
  }
};

// Inputs rounded as the int8 format rounds them, with what each span of blocks needs besides.
struct SpanFormat {
  static constexpr int kRows = kIntegerTileRows, kSteps = kGroup / kStep / 2;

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
    const uint8_t* table;
  };

  bool small;
  int span, centre;

  PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) const {
    typedef int8_t Narrow __attribute__((vector_size(kLanes)));
    Ints rounded[kGroup / kLanes];
    int8_t negated[kGroup];
    out.scales[row] = round_group(values, 127, rounded);
    for (int v = 0; v < kGroup / kLanes; ++v) {
      const auto bytes = __builtin_convertvector(rounded[v], Narrow);
      write(out.values[row] + v * kLanes, bytes);
      write(negated + v * kLanes, -bytes);
    }
    const Ints ones = splat(int32_t{each_byte(1)}), centres = ones * (small ? centre : 0);
    for (int index = 0; index * span < kGroup; ++index) {
      Ints sum{}, start{};
      for (int k = index * span; k < (index + 1) * span; k += kStep) {
        const Ints x = splat(read<int32_t>(negated + k));
        sum = dot_small(sum, ones, x);
        start = dot_small(start, centres, x);
      }
      const int total = -widen_small(sum)[0];
      out.starts[index][row] = small ? start[0] : -centre * total;
      out.sums[index][row] = static_cast<float>(total);
    }
  }

  // Bytes need no unpacking, so one loop serves spans of any length.
  template <bool kSmall, int kCount>
  PREFOLD_NOINLINE static void multiply_bytes(const Inputs* inputs, const Stretch stretch, int span,
                                              Floats* totals, Prefetcher next) {
    const auto* steps = reinterpret_cast<const uint32_t (*)[kPanel]>(stretch.codes);
    for (int group = 0, number = 0; group < stretch.groups; ++group) {
      next.begin_group();
      for (int k = 0, index = 0; k < kGroup; ++index, ++number) {
        Tile<kSmall, kCount> tile(inputs[group], index);
        const int end = k + span;
        do {
          PREFOLD_UNROLL
          for (int step = 0; step < kLeastBlock / kStep; ++step, ++steps, k += kStep) {
            if (step % 2 == 0) next.advance();
            tile.add_step(k, [&](int v) { return read<Ints>(*steps + v * kLanes); });
          }
        } while (k < end);
        asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
        tile.finish(stretch, number, totals);
      }
    }
  }

  // For a lone tile, which would not repay the widening of the codes.
  template <class R, int kSpan, int kCount>
  PREFOLD_NOINLINE static void multiply_runs(const Inputs* inputs, const Stretch stretch, Floats* totals,
                                             Prefetcher next) {
    const auto* runs = reinterpret_cast<const R*>(stretch.codes);
    for (int run = 0; run < stretch.groups * kGroupRuns; ++run) {
      if (run % kGroupRuns == 0) next.begin_group();
      PREFOLD_UNROLL
      for (int first = 0; first < kRun; first += kSpan) {
        const int place = run % kGroupRuns * kRun;
        Tile<true, kCount> tile(inputs[run / kGroupRuns], (place + first) / kSpan);
        PREFOLD_UNROLL
        for (int step = first / kStep; step < (first + kSpan) / kStep; ++step) {
          if (step % 2 == 0) next.advance();
          tile.add_step(place + step * kStep, [&](int v) { return runs[run].get(step, v, stretch.table); });
        }
        asm volatile("" ::: "memory");
        tile.finish(stretch, (run * kRun + first) / kSpan, totals);
      }
    }
  }

 private:
  // The integer sums of one span, in registers.
  template <bool kSmall, int kCount>
  struct Tile {
    const Inputs& inputs;
    int index;
    Ints sums[kCount][kTileVectors];

    PREFOLD_INLINE Tile(const Inputs& group, int span_index) : inputs(group), index(span_index) {
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat(inputs.starts[index][r]);
      }
    }

    template <class Weights>
    PREFOLD_INLINE void add_step(int place, const Weights& weights) {
      Ints w[kTileVectors];
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) w[v] = weights(v);
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Ints x = splat(read<int32_t>(inputs.values[r] + place));
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          sums[r][v] = kSmall ? dot_small(sums[r][v], w[v], x) : dot_bytes(sums[r][v], w[v], x);
          keep_in_order(sums[r][v]);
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
          const auto dot = __builtin_convertvector(kSmall ? widen_small(sums[r][v]) : sums[r][v], Floats);
          const Floats product = kOffsets ? fma(dot, scales[v], sum * offsets[v]) : dot * scales[v];
          totals[r * kTileVectors + v] = fma(product, scale, totals[r * kTileVectors + v]);
        }
      }
    }
  };
};

// Multiplies the codes themselves by inputs rounded to bytes.
struct IntegerBlocks : BlockReader {
  using F = SpanFormat;
  static constexpr int kStretch = std::max<int>(kWidenedBytes / (kSlab * kPanel), 1) * kSlabGroups;
  F format{small, span, centre};

  using BlockReader::BlockReader;

  PREFOLD_NOINLINE void multiply(int panel, const Tiles<F>& band) const {
    SpanScales<kStretch> spans;
    ByteRun runs[kStretch * kGroupRuns];
    // A lone tile waits on memory, which stands idle during a long turn of widening.
    const bool is_lone = band.rows <= F::kRows;
    const int length = is_lone ? kSlabGroups : kStretch;
    for (int group = 0; group < groups; group += length) {
      const int count = std::min(length, groups - group);
      const std::byte* from = slab(panel, group);
      for (int within = 0; within < count; within += kSlabGroups) {
        const int first = within * kGroup / span;
        widen_centred_scales(from + bytes_of(within), spans.scales + first, spans.offsets + first);
      }
      F::Stretch stretch{from + header_bytes, count, spans.scales,
                         has_offsets() || base ? spans.offsets : nullptr, table};
      const auto for_tiles = [&](const auto& multiply) {
        band.for_each(group, count, from + bytes_of(kStretch), static_cast<int>(bytes_of(count)) / count,
                      multiply);
      };
      const auto multiply_runs = [&]<class R, int kSpan>(std::type_identity<R>,
                                                         std::integral_constant<int, kSpan>) {
        for_tiles([&](auto rows, auto* x, Floats* sums, auto next) {
          F::multiply_runs<R, kSpan, rows()>(x, stretch, sums, next);
        });
      };
      if (is_lone && with_common_run(multiply_runs)) continue;
      if (!is_lone || stored_bits(blocks.levels.bits) < 8) {
        for (int within = 0; within < count; within += kSlabGroups)
          widen_codes(from + bytes_of(within) + header_bytes, std::min(kSlabGroups, count - within),
                      runs + within * kGroupRuns);
        stretch.codes = reinterpret_cast<std::byte*>(runs);
      }
      for_tiles([&](auto rows, auto* x, Floats* sums, auto next) {
        small ? F::multiply_bytes<true, rows()>(x, stretch, span, sums, next)
              : F::multiply_bytes<!kHasShortSums, rows()>(x, stretch, span, sums, next);
      });
    }
  }

 private:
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
