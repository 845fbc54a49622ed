// Matrix formats that keep the checkpoint's numbers, and multiply them in float32.
//
// A format says how a panel of outputs and a tile of rows are stored for one group of inputs, and multiplies
// them. Each sum runs over the inputs in order, in its own lane, so its bits do not depend on the tile.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

constexpr int kPanel = kTileVectors * kLanes;  // outputs stored and computed together
constexpr int kGroup = 64;                     // inputs stored together; integer formats give each a scale

// Walks through the weights that come next, so that memory is read evenly while these are multiplied.
class Prefetcher {
 public:
  // Each group's multiplication covers `bytes`, and calls `advance` `steps` times.
  Prefetcher(uintptr_t start, size_t bytes, size_t steps)
      : address_(start),
        step_(std::min<size_t>((bytes - 1) / steps + 1, kLine)),
        surplus_lines_(bytes > steps * kLine ? (bytes - 1) / kLine + 1 - steps : 0) {}

  // The same walk, for a multiplication that calls `advance` in only every so many of its steps.
  PREFOLD_INLINE Prefetcher in_fewer_steps(size_t steps, size_t every) const {
    return {address_, step_ * (steps + surplus_lines_), steps / every};
  }

  // Only a band of very few tiles has more lines to fetch than steps to fetch them in.
  PREFOLD_INLINE void begin_group() {
    for (size_t line = 0; line < surplus_lines_; ++line) advance();
  }

  PREFOLD_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address_), 0, 2);
    address_ += step_;
  }

  // For a kernel of a few long steps, in place of both the others: its surplus is too large to fetch at once.
  PREFOLD_INLINE void advance_evenly(size_t steps) {
    advance();
    if (surplus_lines_ == 0) [[likely]]
      return;
    for (size_t line = 0; line < surplus_lines_; line += steps) advance();
  }

 private:
  static constexpr size_t kLine = 64;
  uintptr_t address_;
  size_t step_, surplus_lines_;
};

struct Brain {
  uint16_t bits;
};

template <class Stored>
struct FloatFormat {
  static constexpr int kRows = kTileRows;

  struct Weights {
    Stored values[kGroup][kPanel];
  };
  struct Inputs {
    float values[kRows][kGroup];
  };

  // The inputs of one step. Beside another thread on the same core, the count of instructions sets the speed,
  // so a step is long and has one prefetch.
  static constexpr int kDepth = 8, kSteps = kGroup / kDepth;

  // `values` came from this format, so narrowing them is exact.
  static void pack_weights(const float* values, int column, Weights& out) {
    Stored narrow[kGroup];
    if constexpr (std::is_same_v<Stored, Brain>) {
      for (int k = 0; k < kGroup; ++k) narrow[k].bits = static_cast<uint16_t>(as<uint32_t>(values[k]) >> 16);
      // Two vectors are interleaved, so that a shift widens one and a mask the other.
      column = column / (2 * kLanes) * 2 * kLanes + column % kLanes * 2 + column / kLanes % 2;
    } else {
      for (int k = 0; k < kGroup; k += kLanes) store(narrow + k, load(values + k));
    }
    for (int k = 0; k < kGroup; ++k) out.values[k][column] = narrow[k];
  }

  static PREFOLD_INLINE void pack_inputs(const Floats* values, int row, Inputs& out) {
    for (int v = 0; v < kGroup / kLanes; ++v) store(out.values[row] + v * kLanes, values[v]);
  }

  static PREFOLD_INLINE Floats widen(const Stored* panel, int vector) {
    if constexpr (std::is_same_v<Stored, Brain>) {
      const auto pair = read<Bits>(panel + vector / 2 * 2 * kLanes);
      return as<Floats>(vector % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return load(panel + vector * kLanes);
    }
  }

  template <int kCount>
  PREFOLD_NOINLINE static void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                        Floats* totals, Prefetcher next) {
    Floats sums[kCount][kTileVectors];
    PREFOLD_UNROLL
    for (int r = 0; r < kCount; ++r) {
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = totals[r * kTileVectors + v];
    }
    for (int group = 0; group < groups; ++group) {
#pragma GCC unroll 1
      for (ptrdiff_t first = 0; first < kGroup; first += kDepth) {
        next.advance_evenly(kSteps);
        PREFOLD_UNROLL
        for (int k = 0; k < kDepth; ++k) {
          add_products(sums, &inputs[group].values[0][first + k], kGroup, [&](int v) PREFOLD_INLINE_LAMBDA {
            return widen(weights[group].values[first + k], v);
          });
        }
      }
    }
    PREFOLD_UNROLL
    for (int r = 0; r < kCount; ++r) {
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) totals[r * kTileVectors + v] = sums[r][v];
    }
  }
};

}  // namespace prefold::PREFOLD_ISA
