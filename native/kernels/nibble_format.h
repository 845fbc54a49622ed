// The format of four bits for an instruction set with short sums. Its levels are small, which saves twice.
//
// A whole slab is summed in two halves of 16 bits, and then widened and scaled once. And a byte holds the sum
// of a level and an input, so Winograd's inner product halves the multiplications:
//
//   x w + y v = (x + v) (y + w) - x y - v w
//
// The last two terms are of the inputs alone and of the weights alone, and each sum starts from them.
#pragma once

#include "kernels/halved_group.h"
#include "kernels/nibble_tables.h"
#include "kernels/packing.h"

namespace prefold::PREFOLD_ISA {

// Up to a slab of one row, rotated group by group.
struct RotatedSlab {
  HalvedGroup groups[kSlabGroups];
  HalfSquares squares;
  float peak;

  // read(group, values) gives a group.
  template <class Read>
  PREFOLD_INLINE RotatedSlab(int first, int count, const Read& read) {
    Floats peaks{};
    for (int i = 0; i < count; ++i) {
      HalvedGroup group;
      read(first + i, group.values);
      group.rotate();
      squares.add(group);
      peaks = max(peaks, group.peaks());
      groups[i] = group;
    }
    peak = max_of(peaks);
  }
};

struct NibbleFormat {
  // Registers hold 8 sums, 4 vectors of levels and 4 of factors.
  static constexpr int kRows = 4;
  // A pair is a step of the first half of a group, for x and w, and that of the second, for y and v.
  static constexpr int kPairs = HalvedGroup::kSteps / 2;
  static constexpr int kSteps = 4;  // of the prefetcher

  // The first factor is unsigned, so x has an offset.
  static constexpr int kInputRms = 15, kInputPeak = 48, kOffset = kInputPeak + kMostLevel;
  static_assert(2 * (2 * kOffset) * kOffset < 1 << 15, "two products must not saturate");
  static_assert(kSlab / 2 * (kNibbleRms + kWidestGap / 2.) * (kInputRms + 0.5) < 1 << 15, "a half must fit");

  struct Inputs {
    uint32_t steps[kRows][HalvedGroup::kSteps];
    float scales[kRows];  // these two only in a slab's first group
    int32_t starts[kRows];
  };

  struct Header {
    float scales[kPanel];
    int32_t starts[kPanel];  // cancel v w, and what the offset adds
  };

  // The levels of a pair, for one vector of outputs: w, and then v.
  struct Pair {
    Ints first, second;
  };

  // A panel's last slab ends after its last group.
  struct Slab {
    Header header;
    uint8_t tables[kSlabGroups][kPairs][kTileVectors];
    uint32_t codes[kSlabGroups][kPairs][kPanel];

    PREFOLD_INLINE Pair levels(int group, int pair, int vector) const {
      const auto* table = reinterpret_cast<const uint8_t*>(kNibbleLevels[tables[group][pair][vector]].data());
      const auto both = read<Bits>(codes[group][pair] + vector * kLanes);
      return {look_up(table, as<Ints>(both & each_byte(15))),
              look_up(table, as<Ints>(both >> 4 & each_byte(15)))};
    }
  };

  struct WideSlab {
    Header header;
    Pair pairs[kSlabGroups][kPairs][kTileVectors];

    PREFOLD_INLINE Pair levels(int group, int pair, int vector) const { return pairs[group][pair][vector]; }
  };

  static PREFOLD_INLINE Ints add_bytes(Ints a, Ints b) {
    using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
    return as<Ints>(as<Bytes>(a) + as<Bytes>(b));
  }

  static PREFOLD_INLINE Ints with_offset(Ints bytes) {
    return add_bytes(bytes, splat(int32_t{each_byte(kOffset)}));
  }

  template <class Read>
  static PREFOLD_INLINE void pack_row(const Read& read_group, int groups, int row, Inputs* out) {
    for (int first = 0; first < groups; first += kSlabGroups) {
      const int count = std::min(kSlabGroups, groups - first);
      const RotatedSlab slab(first, count, read_group);
      const float scale =
          std::max(slab.squares.rms(kSlabGroups) * (1.f / kInputRms), slab.peak * (1.f / kInputPeak));
      Ints products{};
      for (int i = 0; i < count; ++i) {
        uint32_t* steps = out[first + i].steps[row];
        slab.groups[i].round_to_bytes(scale, steps);
        for (int pair = 0; pair + kLanes <= kPairs; pair += kLanes) {
          const Ints x = with_offset(read<Ints>(steps + pair));
          write(steps + pair, x);
          products = dot_small(products, x, read<Ints>(steps + kPairs + pair));
        }
      }
      out[first].scales[row] = scale;
      out[first].starts[row] = start_against(products);
    }
  }

  PREFOLD_NOINLINE static void widen(const Slab* __restrict from, int groups, WideSlab* __restrict to) {
    for (; groups > 0; groups -= kSlabGroups, ++from, ++to) {
      to->header = from->header;
      for (int group = 0; group < std::min(kSlabGroups, groups); ++group) {
        PREFOLD_UNROLL
        for (int i = 0; i < kPairs * kTileVectors; ++i) {
          const int pair = i / kTileVectors, v = i % kTileVectors;
          to->pairs[group][pair][v] = from->levels(group, pair, v);
        }
      }
    }
  }

  template <int kCount, class AnySlab>
  PREFOLD_NOINLINE static void multiply(const Inputs* inputs, const AnySlab* slab, int groups, Floats* totals,
                                        Prefetcher next) {
    for (; groups > 0; groups -= kSlabGroups, inputs += kSlabGroups, ++slab) {
      SmallSums sums[kCount][kTileVectors];
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sums[r][v] =
              as<SmallSums>(splat(inputs->starts[r])) + read<SmallSums>(slab->header.starts + v * kLanes);
      }
      int group = 0;
      do {
        next.begin_group();
        PREFOLD_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          if (pair % (kPairs / kSteps) == 0) next.advance();
          Pair levels[kTileVectors];
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) levels[v] = slab->levels(group, pair, v);
          PREFOLD_UNROLL
          for (int r = 0; r < kCount; ++r) add_products(sums[r], levels, inputs[group].steps[r] + pair);
        }
      } while (++group < std::min(kSlabGroups, groups));
      asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats weight_scales = load(slab->header.scales + v * kLanes);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const auto dot = __builtin_convertvector(widen_small(as<Ints>(sums[r][v])), Floats);
          Floats& total = totals[r * kTileVectors + v];
          total = fma(dot, weight_scales * inputs->scales[r], total);
        }
      }
    }
  }

 private:
  static PREFOLD_INLINE void add_products(SmallSums* sums, const Pair* levels, const uint32_t* steps) {
    const Ints x = splat(read<int32_t>(steps)), y = splat(read<int32_t>(steps + kPairs));
    PREFOLD_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      sums[v] +=
          as<SmallSums>(dot_small(Ints{}, add_bytes(x, levels[v].second), add_bytes(y, levels[v].first)));
      keep_in_order(sums[v]);
    }
  }
};

}  // namespace prefold::PREFOLD_ISA
