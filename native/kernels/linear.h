// Matrix products, with the norm before them and the bias, gate, residual or argmax after them fused in.
#pragma once

#include "kernels/packing.h"

namespace prefold::PREFOLD_ISA {

// A task multiplies a band of input rows by a panel of output columns. The band should stay in L2 from panel
// to panel, but it must be tall enough to hide the reading of the weights from memory.
constexpr size_t kBandBytes = 320 << 10;
constexpr int kFewestBandRows = 64, kMostBandRows = 256;
// A panel is walked in stretches, so that the current one and the prefetched one both fit in cache.
constexpr size_t kStretchBytes = 40 << 10;

template <class F>
int count_bands(int tiles, const Packed<F>& packed, int threads) {
  const int fitting = static_cast<int>(kBandBytes / (sizeof(typename F::Inputs) * packed.groups));
  const int most_tiles = std::clamp(fitting, ceil_div(kFewestBandRows, F::kRows), kMostBandRows / F::kRows);
  return std::min(tiles, std::max(ceil_div(tiles, most_tiles), ceil_div(4 * threads, packed.panels)));
}

// Calls finish(first_row, rows, panel, sums, thread) once for each band of each panel of the product.
template <class F, class Finish>
void multiply(ThreadPool& pool, Rows<const float> x, Norm norm, const Packed<F>& packed,
              const Finish& finish) {
  if (x.count == 0) return;
  const auto* inputs = pack_inputs<F>(pool, x, norm);
  const int tiles = ceil_div(x.count, F::kRows), bands = count_bands(tiles, packed, pool.size());
  const int stretches = ceil_div(packed.groups, kStretchBytes / sizeof(typename F::Weights));
  const int stretch = ceil_div(packed.groups, stretches);

  pool.run(bands * packed.panels, [&](int task, int thread) {
    const int band = task / packed.panels, panel = task % packed.panels;
    const auto edge = [&](int64_t index) { return static_cast<int>(tiles * index / bands); };
    const int first_tile = edge(band), band_tiles = edge(band + 1) - first_tile;
    const int first_row = first_tile * F::kRows, rows = std::min(band_tiles * F::kRows, x.count - first_row);

    Floats sums[kMostBandRows * kTileVectors];
    for (int r = 0; r < rows; ++r)
      std::memcpy(sums + r * kTileVectors, packed.bias(panel), kPanel * sizeof(float));

    const size_t share = ceil_div(sizeof(typename F::Weights), band_tiles);
    for (int group = 0; group < packed.groups; group += stretch) {
      const int groups = std::min(stretch, packed.groups - group);
      const auto* weights = packed.weights(panel) + group;
      for (int tile = 0; tile < band_tiles; ++tile) {
        const Prefetcher next(reinterpret_cast<uintptr_t>(weights + groups) + tile * groups * share, share,
                              F::kSteps);
        with_constant<F::kRows>(rows - tile * F::kRows, [&](auto count) {
          F::template multiply<count()>(inputs + ptrdiff_t{first_tile + tile} * packed.groups + group,
                                        weights, groups, sums + tile * F::kRows * kTileVectors, next);
        });
      }
    }
    finish(first_row, rows, panel, sums, thread);
  });
}

template <class F>
void linear(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix, Rows<float> out,
            bool accumulate) {
  const Packed<F> packed(matrix);
  multiply(pool, x, norm, packed, [&](int first_row, int rows, int panel, Floats* sums, int) {
    const int first = panel * packed.panel_outputs, count = std::min(packed.panel_outputs, out.width - first);
    // Copies, which the compiler need not read again after every store.
    const Rows<float> targets = out;
    const bool adds = accumulate;
    if (matrix.gated) {
      for (Floats* row = sums; row < sums + rows * kTileVectors; row += kTileVectors) {
        for (int v = 0; v < kTileVectors / 2; ++v) row[v] = silu(row[v]) * row[v + kTileVectors / 2];
      }
    }
    for (int r = 0; r < rows; ++r) {
      float* target = targets[first_row + r] + first;
      PREFOLD_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        if (v * kLanes >= count) break;
        Floats result = sums[r * kTileVectors + v];
        if (adds) result += load_some(target + v * kLanes, count - v * kLanes, 0);
        store_some(target + v * kLanes, count - v * kLanes, result);
      }
    }
  });
}

// Ties go to the first column, so the order in which threads offer columns does not matter.
struct Leader {
  float value = -kInfinity;
  int32_t column = 0;

  void offer(float other, int32_t other_column) {
    if (other > value || (other == value && other_column < column)) *this = {other, other_column};
  }
};

template <class F>
void linear_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix, int32_t* out) {
  pool.reserve_thread_scratch(x.count * sizeof(Leader));
  const auto leaders = [&](int thread) { return reinterpret_cast<Leader*>(pool.thread_scratch(thread)); };
  for (int thread = 0; thread < pool.size(); ++thread) std::fill_n(leaders(thread), x.count, Leader{});

  const auto offer = [&](int row, int panel, const Floats* sums, int thread) {
    Leader& leader = leaders(thread)[row];
    Floats peaks = splat(-kInfinity);
    for (int v = 0; v < kTileVectors; ++v)
      peaks = max(peaks, abs(sums[v]) < kInfinity ? sums[v] : splat(kInfinity));
    if (max_of(peaks) < leader.value) return;
    for (int i = 0; i < std::min(kPanel, matrix.outputs - panel * kPanel); ++i) {
      const float value = sums[i / kLanes][i % kLanes];
      std::isfinite(value) ? leader.offer(value, panel * kPanel + i) : leader.offer(kInfinity, kNoToken);
    }
  };
  multiply(pool, x, norm, Packed<F>(matrix), [&](int first, int rows, int panel, Floats* sums, int thread) {
    for (int r = 0; r < rows; ++r) offer(first + r, panel, sums + r * kTileVectors, thread);
  });

  for (int row = 0; row < x.count; ++row) {
    Leader best;
    for (int thread = 0; thread < pool.size(); ++thread)
      best.offer(leaders(thread)[row].value, leaders(thread)[row].column);
    out[row] = best.column;
  }
}

}  // namespace prefold::PREFOLD_ISA
