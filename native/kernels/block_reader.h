// Widens a short stretch of a quantised matrix's panel into the first-level cache: its codes to bytes, and
// its scales to floats. A whole band of rows then multiplies it, so a layout needs no product of its own.
#pragma once

#include <numeric>

#include "kernels/block_packing.h"

namespace prefold::PREFOLD_ISA {

// So few rows take each weight straight from its register, with the same arithmetic.
constexpr int kFewRows = 4;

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

// The same for the usual case, in which each span has a value, and they share any factor.
PREFOLD_NOINLINE inline void widen_span_numbers(const SlabScales& stored, const std::byte* slab, float unit,
                                                PanelFloats* out) {
  PanelFloats factors;
  with_numbers(stored.factors.type, slab + stored.factors.start, [&](const auto& numbers) {
    for (int v = 0; v < kTileVectors; ++v) factors[v] = numbers(v * kLanes) * unit;
  });
  const int spans = kSlab >> stored.values.shift;
  with_numbers(stored.values.type, slab + stored.values.start, [&](const auto& numbers) {
    for (int first = 0; first < spans; first += kSlabGroups) {
      PREFOLD_UNROLL
      for (int i = 0; i < kSlabGroups * kTileVectors; ++i)
        out[first + i / kTileVectors][i % kTileVectors] =
            numbers(first * kPanel + i * kLanes) * factors[i % kTileVectors];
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
    int reach = 1 << (stored_bits(levels.bits) - 1);  // from the middle of the bytes to either end
    if (levels.kind == Levels::table) {
      const auto [low, high] = std::minmax_element(levels.entries.begin(), levels.entries.end());
      reach = std::max(-*low, int{*high});
    }
    small = reach * kLeastBlock <= kMostSmall;
    // The longest that lies within a block, and whose sums fit.
    span = std::gcd(block_places, !small ? kGroup : reach * kRun <= kMostSmall ? kRun : kLeastBlock);
    centre = small ? reach : kByteOffset;
    if (levels.kind == Levels::integers) {
      const bool is_centred =
          levels.zero >= 0 && std::max(levels.zero, 2 * reach - levels.zero) * span <= kMostSmall;
      if (is_centred) {
        centre = levels.zero;
      } else {
        base = reach - levels.zero;
      }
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
    if (1 << stored.values.shift == span && stored.factors.shift == kSlabShift)
      return widen_span_numbers(stored, slab, unit, out);
    PanelFloats units, factors[kSlab / kLeastBlock];
    std::fill_n(units, kTileVectors, splat(unit));
    widen_numbers(stored.factors, slab, 1 << stored.factors.shift, &units, kSlabShift, factors);
    widen_numbers(stored.values, slab, span, factors, stored.factors.shift, out);
  }
};

}  // namespace prefold::PREFOLD_ISA
