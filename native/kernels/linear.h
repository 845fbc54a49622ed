// Matrix products, with the norm before them and the bias, gate, residual or argmax after them fused in.
#pragma once

#include "kernels/packing.h"

namespace prefold::PREFOLD_ISA {

// A task multiplies a band of input rows by a panel of output columns. The band should stay in L2 from panel
// to panel, but it must be tall enough to hide the reading of the weights from memory.
constexpr size_t kBandBytes = 320 << 10;
constexpr int kFewestBandRows = 64, kMostBandRows = 256;

template <class F>
int count_bands(int tiles, const Panels& packed, int threads) {
  const int fitting = static_cast<int>(kBandBytes / (sizeof(typename F::Inputs) * packed.groups));
  const int most_tiles = std::clamp(fitting, ceil_div(kFewestBandRows, F::kRows), kMostBandRows / F::kRows);
  return std::min(tiles, std::max(ceil_div(tiles, most_tiles), ceil_div(4 * threads, packed.panels)));
}

// Calls finish(first_row, rows, panel, sums, thread) once for each band of each panel of the product. If that
// writes to `out`, its places there are fetched in time.
// Returns the packed inputs, which last until the pool's shared scratch is taken again.
template <class Product, class Finish>
auto multiply(ThreadPool& pool, Rows<const float> x, Norm norm, const Product& packed, const Finish& finish,
              Rows<float> out = {}) {
  using F = decltype(packed.format);
  if (x.count == 0) return static_cast<const typename F::Inputs*>(nullptr);
  const auto* inputs = pack_inputs(pool, x, norm, packed.format, packed);
  const int tiles = ceil_div(x.count, F::kRows), bands = count_bands<F>(tiles, packed, pool.size());

  pool.run(bands * packed.panels, [&](int task, int thread) {
    const int band = task / packed.panels, panel = task % packed.panels;
    const auto edge = [&](int64_t index) { return static_cast<int>(tiles * index / bands); };
    const int first_tile = edge(band), band_tiles = edge(band + 1) - first_tile;
    const int first_row = first_tile * F::kRows, rows = std::min(band_tiles * F::kRows, x.count - first_row);

    Floats sums[kMostBandRows * kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats bias = load(packed.bias(panel) + v * kLanes);
      for (int r = 0; r < rows; ++r) sums[r * kTileVectors + v] = bias;
    }

    Rows<float> targets{};
    if (out.data)
      targets = {out[first_row] + panel * packed.panel_outputs, rows, packed.panel_outputs, out.stride};
    packed.multiply(panel,
                    {inputs + ptrdiff_t{first_tile} * packed.groups, rows, packed.groups, sums, targets});
    finish(first_row, rows, panel, sums, thread);
  });
  return inputs;
}

template <class Product>
void linear(ThreadPool& pool, Rows<const float> x, Norm norm, const Product& packed, Rows<float> out,
            bool accumulate) {
  const auto finish = [&](int first_row, int rows, int panel, Floats* sums, int) {
    const int first = panel * packed.panel_outputs, count = std::min(packed.panel_outputs, out.width - first);
    // Copies, which the compiler need not read again after every store.
    const Rows<float> targets = out;
    const bool adds = accumulate;
    if (packed.gated) {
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
  };
  multiply(pool, x, norm, packed, finish, out);
}

// For gates and values that cannot share a panel, because their formats differ.
inline void gate(ThreadPool& pool, Rows<const float> x, Rows<float> out, bool accumulate) {
  pool.run(x.count, [&](int row, int) {
    for (int i = 0; i < out.width; i += kLanes) {
      const int count = out.width - i;
      Floats result = silu(load_some(x[row] + i, count, 0)) * load_some(x[row] + out.width + i, count, 0);
      if (accumulate) result += load_some(out[row] + i, count, 0);
      store_some(out[row] + i, count, result);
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

  // A sum that is not finite beats all others, as `kNoToken`.
  PREFOLD_INLINE void offer_panel(int panel, const Floats* sums, int outputs) {
    Floats peaks = splat(-kInfinity);
    for (int v = 0; v < kTileVectors; ++v)
      peaks = max(peaks, abs(sums[v]) < kInfinity ? sums[v] : splat(kInfinity));
    if (max_of(peaks) < value) return;
    for (int i = 0; i < std::min(kPanel, outputs - panel * kPanel); ++i) {
      const float sum = sums[i / kLanes][i % kLanes];
      std::isfinite(sum) ? offer(sum, panel * kPanel + i) : offer(kInfinity, kNoToken);
    }
  }
};

template <class Product>
void linear_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Product& packed, int32_t* out) {
  pool.reserve_thread_scratch(x.count * sizeof(Leader));
  const auto leaders = [&](int thread) { return reinterpret_cast<Leader*>(pool.thread_scratch(thread)); };
  for (int thread = 0; thread < pool.size(); ++thread) std::fill_n(leaders(thread), x.count, Leader{});

  multiply(pool, x, norm, packed, [&](int first, int rows, int panel, Floats* sums, int thread) {
    for (int r = 0; r < rows; ++r)
      leaders(thread)[first + r].offer_panel(panel, sums + r * kTileVectors, packed.outputs);
  });

  for (int row = 0; row < x.count; ++row) {
    Leader best;
    for (int thread = 0; thread < pool.size(); ++thread)
      best.offer(leaders(thread)[row].value, leaders(thread)[row].column);
    out[row] = best.column;
  }
}

}  // namespace prefold::PREFOLD_ISA
