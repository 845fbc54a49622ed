// Rounds bell-shaped weights to four bits. Each block of 64 picks the best of 256 tables of levels, which
// errs less than a scale of its own would, and leaves the levels of all the blocks in one unit.
#pragma once

#include "kernels/integer_formats.h"

namespace prefold::PREFOLD_ISA {

// The tables suit weights of this root mean square and this peak. No level is larger than kMostLevel, and
// none that is chosen is larger than its weight by more than half of kWidestGap.
constexpr int kNibbleRms = 12, kNibblePeak = 45, kMostLevel = 42, kWidestGap = 9;
constexpr int kNibbleTables = 256;

// One curve, whose levels crowd near the middle, stretched between 16 low ends and 16 high ends.
alignas(64) inline constexpr auto kNibbleLevels = [] {
  constexpr double kLeastEnd = 17, kBend = 0.3;
  const auto end = [](int number) { return kLeastEnd + (kMostLevel - kLeastEnd) * number / 15; };
  std::array<std::array<int8_t, 16>, kNibbleTables> tables{};
  for (int table = 0; table < kNibbleTables; ++table) {
    const double low = -end(table % 16), high = end(table / 16);
    for (int code = 0; code < 16; ++code) {
      const double even = code / 7.5 - 1, bent = even * (1 - kBend + kBend * even * even);
      const double level = (high + low + (high - low) * bent) / 2;
      tables[table][code] = static_cast<int8_t>(level < 0 ? level - 0.5 : level + 0.5);
    }
  }
  return tables;
}();

static_assert(std::all_of(kNibbleLevels.begin(), kNibbleLevels.end(), [](const auto& levels) {
  const auto is_wide = [](int a, int b) { return b - a > kWidestGap; };
  return std::adjacent_find(levels.begin(), levels.end(), is_wide) == levels.end();
}));

// A weight is known by its bin: twice its size, rounded down. The edges between levels are edges of bins.
class NibbleRounder {
 public:
  static constexpr int kBlock = 2 * sizeof(Ints);
  using Block = std::array<int8_t, kBlock>;

  static const NibbleRounder& get() {
    static const NibbleRounder rounder;
    return rounder;
  }

  static constexpr auto middle_of(auto bin) { return 0.5f * bin + 0.25f; }

  int best_table(const Block& bins) const {
    uint16_t errors[kNibbleTables];
    for (int first = 0; first < kNibbleTables; first += kAtOnce) {
      Errors sums[kVectors] = {};
      for (const int bin : bins) {
        PREFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sums[v] += read<Errors>(errors_[index_of(bin)] + first + v * 2 * kLanes);
      }
      std::memcpy(errors + first, sums, sizeof sums);
    }
    uint32_t best = ~0u;
    for (uint32_t table = 0; table < kNibbleTables; ++table)
      best = std::min(best, uint32_t{errors[table]} << 8 | table);
    return best & 255;
  }

  int code(int table, int bin) const { return codes_[table][index_of(bin)]; }

 private:
  using Errors = uint16_t __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kVectors = 8, kAtOnce = kVectors * 2 * kLanes;
  static constexpr int kBins = 256;  // every byte, since a weight that is not finite has any

  static int index_of(int bin) { return bin & 255; }

  NibbleRounder() {
    for (int table = 0; table < kNibbleTables; ++table) {
      const auto& levels = kNibbleLevels[table];
      for (int bin = -kBins / 2, code = 0; bin < kBins / 2; ++bin) {
        while (code < 15 && bin >= levels[code] + levels[code + 1]) ++code;
        const float error = middle_of(bin) - levels[code];
        codes_[table][index_of(bin)] = static_cast<uint8_t>(code);
        errors_[index_of(bin)][table] =
            static_cast<uint16_t>(std::min<float>(2 * error * error, 0xffff / kBlock));
      }
    }
  }

  alignas(64) uint16_t errors_[kBins][kNibbleTables];
  uint8_t codes_[kNibbleTables][kBins];
};

}  // namespace prefold::PREFOLD_ISA
