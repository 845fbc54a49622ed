// Packs a matrix in the format of nibble_format.h, and walks its panels.
#pragma once

#include "kernels/nibble_format.h"

namespace prefold::PREFOLD_ISA {

struct PackedNibbles : Panels {
  using F = NibbleFormat;
  F format{};

  explicit PackedNibbles(const Matrix& matrix) : Panels(matrix, matrix.inputs) {}

  size_t bytes() const { return bias_bytes() + panels * bytes_of(groups); }

  void multiply(int panel, const Tiles<F>& band) const {
    const auto multiply_stretch = [&](int group, int count, const auto* slabs) {
      const auto* next = reinterpret_cast<const std::byte*>(slab(panel, group)) + bytes_of(count);
      band.for_each(group, count, next, ceil_div(bytes_of(count), count),
                    [&](auto rows, auto* x, Floats* sums, auto ahead) {
                      F::multiply<rows()>(x, slabs, count, sums, ahead);
                    });
    };
    if (band.rows <= F::kRows) return multiply_stretch(0, groups, slab(panel, 0));
    // Several tiles repay looking the levels up once.
    F::WideSlab wide[kStretch / kSlabGroups];
    for (int group = 0; group < groups; group += kStretch) {
      const int count = std::min(kStretch, groups - group);
      F::widen(slab(panel, group), count, wide);
      multiply_stretch(group, count, wide);
    }
  }

  void pack_panel(int panel, const Source& source) const {
    const auto rows = begin_panel(panel, source.bias);
    for (int group = 0; group < groups; group += kSlabGroups) {
      for (int v = 0; v < kTileVectors; ++v)
        pack_vector(source, &rows[v * kLanes], group, v, *slab(panel, group));
    }
  }

 private:
  static constexpr int kStretch = ceil_div(kWidenedBytes, sizeof(F::WideSlab)) * kSlabGroups;
  using Bins = uint32_t[kSlabGroups][HalvedGroup::kSteps];

  // Of a panel's first groups.
  static size_t bytes_of(int count) {
    return ceil_div(count, kSlabGroups) * offsetof(F::Slab, codes) + count * sizeof(F::Slab::codes[0]);
  }

  F::Slab* slab(int panel, int group) const {
    return reinterpret_cast<F::Slab*>(start + bias_bytes() + panel * bytes_of(groups) + bytes_of(group));
  }

  // Finds the bins of one output's weights in a slab, and returns the unit of their levels.
  float find_bins(const Source& source, int row, int first, int count, Bins& bins) const {
    RotatedSlab slab(first, count, [&](int group, Floats* out) {
      float values[kGroup] = {};
      const int place = group * kGroup;
      if (row >= 0)
        widen_group(source.format, source.rows[row], place, std::min(kGroup, places - place), values);
      std::memcpy(out, values, sizeof values);
    });
    const float unit = std::max(slab.squares.rms(count) / kNibbleRms, slab.peak / kNibblePeak);
    for (int i = 0; i < count; ++i) {
      for (Floats& x : slab.groups[i].values) x -= NibbleRounder::middle_of(0) * unit;
      slab.groups[i].round_to_bytes(unit / 2, bins[i]);
    }
    return slab.peak == 0 ? 0 * unit : unit;
  }

  // A block is what one vector holds: a pair of steps of several outputs.
  void pack_vector(const Source& source, const int* rows, int first, int vector, F::Slab& out) const {
    const NibbleRounder& rounder = NibbleRounder::get();
    const int count = std::min(kSlabGroups, groups - first);
    Bins bins[kLanes];
    Floats units, squares{}, products{};
    for (int lane = 0; lane < kLanes; ++lane)
      units[lane] = find_bins(source, rows[lane], first, count, bins[lane]);

    Ints starts{};
    for (int group = 0; group < count; ++group) {
      for (int pair = 0; pair < F::kPairs; ++pair) {
        Ints steps[2];
        for (int lane = 0; lane < kLanes; ++lane) {
          for (int i = 0; i < 2; ++i) steps[i][lane] = as<int32_t>(bins[lane][group][i * F::kPairs + pair]);
        }
        const auto block = read<NibbleRounder::Block>(steps);
        const int table = rounder.best_table(block);
        uint8_t codes[sizeof(Ints)];
        for (size_t k = 0; k < sizeof codes; ++k)
          codes[k] = rounder.code(table, block[k]) | rounder.code(table, block[k + sizeof codes]) << 4;
        out.tables[group][pair][vector] = static_cast<uint8_t>(table);
        std::memcpy(out.codes[group][pair] + vector * kLanes, codes, sizeof codes);

        const auto [w, v] = out.levels(group, pair, vector);
        starts = dot_small(starts, F::with_offset(v), w);
        for (int k = 0; k < 8; ++k) {
          const Floats weights = NibbleRounder::middle_of(floats_of_byte(steps[k / 4], k % 4));
          squares = fma(weights, weights, squares);
          products = fma(weights, floats_of_byte(k < 4 ? w : v, k % 4), products);
        }
      }
    }
    // This scale leaves the error at right angles to the weights. Rotation lengthened both sides.
    store(out.header.scales + vector * kLanes, units * (squares / max(products, splat(1.f)) / kGroup));
    write(out.header.starts + vector * kLanes, -as<SmallSums>(starts));
  }
};

inline void pack(ThreadPool& pool, const Source& source, const PackedNibbles& packed) {
  pool.run(packed.panels, [&](int panel, int) { packed.pack_panel(panel, source); });
}

}  // namespace prefold::PREFOLD_ISA
