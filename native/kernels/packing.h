// Packs weights and inputs in the order that the matrix kernels read them. A packed matrix is its bias, then
// its weights by panel (output columns computed together) and by group (64 inputs).
#pragma once

#include "kernels/float_formats.h"
#include "kernels/integer_formats.h"
#include "kernels/short_formats.h"

namespace prefold::PREFOLD_ISA {

template <class Body>
auto with_format(Format format, const Body& body) {
  switch (format) {
    case Format::float16:
      return body(FloatFormat<Half>{});
    case Format::bfloat16:
      return body(FloatFormat<Brain>{});
    case Format::int16:
      return body(IntegerFormat<Int16Codes>{});
    case Format::int8:
      return body(IntegerFormat<Int8Codes>{});
    case Format::int4:
    case Format::int4_short:  // unless `PackedNibbles` takes it
      return body(IntegerFormat<Int4Codes>{});
    case Format::int8_short:
      return body(std::conditional_t<kHasShortSums, ShortInt8, IntegerFormat<Int8Codes>>{});
    case Format::float32:
      break;
  }
  return body(FloatFormat<float>{});
}

// A slab is four groups, which some layouts store behind one header.
constexpr int kSlabShift = 8, kSlab = 1 << kSlabShift, kSlabGroups = kSlab / kGroup;

// What every packed matrix has, whatever its weights.
struct Panels {
  int outputs;
  bool gated;
  int panel_outputs;           // a gated panel holds half as many: their gates, then their values
  int panels, places, groups;  // a place is an input, or padding between inputs
  std::byte* start;
  const int32_t* order = nullptr;  // the input at each place of the groups, or -1. Null if they are in order

  Panels(const Matrix& matrix, int place_count)
      : outputs(matrix.outputs),
        gated(matrix.gated),
        panel_outputs(gated ? kPanel / 2 : kPanel),
        panels(ceil_div(outputs, panel_outputs)),
        places(place_count),
        groups(ceil_div(places, kGroup)),
        start(matrix.packed) {}

  size_t bias_bytes() const { return size_t{sizeof(float)} * round_up(panels * kPanel, 16); }
  float* bias(int panel) const { return reinterpret_cast<float*>(start) + panel * kPanel; }

  // Packs a panel's bias, and returns the source's row for each of its columns, or -1.
  std::array<int, kPanel> begin_panel(int panel, const float* biases) const {
    std::array<int, kPanel> rows;
    for (int column = 0; column < kPanel; ++column) {
      const int output = panel * panel_outputs + column % panel_outputs;
      rows[column] = output < outputs ? output + column / panel_outputs * outputs : -1;
      bias(panel)[column] = biases && rows[column] >= 0 ? biases[rows[column]] : 0;
    }
    return rows;
  }
};

// A band of input rows, and its sums with one panel.
template <class F>
struct Tiles {
  const typename F::Inputs* inputs;  // as [tile][group]
  int rows, tile_groups;
  Floats* sums;
  Rows<float> targets = {};  // where the sums will go, if anywhere

  // Calls multiply(rows, inputs, sums, prefetcher) on each tile, from `group` on. Together the tiles fetch as
  // many groups again from `next`.
  template <class Multiply>
  PREFOLD_INLINE void for_each(int group, int groups, const void* next, int group_bytes,
                               const Multiply& multiply) const {
    const int tiles = ceil_div(rows, F::kRows);
    const size_t share = ceil_div(group_bytes, tiles);
    for (int tile = 0; tile < tiles; ++tile) {
      const Prefetcher prefetcher(reinterpret_cast<uintptr_t>(next) + tile * groups * share, share,
                                  F::kSteps);
      with_constant<F::kRows>(rows - tile * F::kRows, [&](auto count) {
        if (group + groups == tile_groups) fetch_targets(tile * F::kRows, count);
        multiply(count, inputs + ptrdiff_t{tile} * tile_groups + group, sums + tile * F::kRows * kTileVectors,
                 prefetcher);
      });
    }
  }

  // Each row's are on a cache line of their own, which no hardware prefetcher foresees.
  PREFOLD_INLINE void fetch_targets(int first_row, int count) const {
    for (int column = 0; column < targets.width; column += 16) {
      for (int r = 0; r < count; ++r) __builtin_prefetch(targets[first_row + r] + column, 1, 2);
    }
  }
};

// A panel is walked in stretches, so that the current one and the prefetched one both fit in cache.
constexpr size_t kStretchBytes = 40 << 10;
// A stretch whose weights are widened before use stays in the first-level cache.
constexpr int kWidenedBytes = 16 << 10;

template <class F>
struct Packed : Panels {
  F format{};

  explicit Packed(const Matrix& matrix) : Panels(matrix, matrix.inputs) {}

  size_t bytes() const { return bias_bytes() + sizeof(typename F::Weights) * panels * groups; }
  typename F::Weights* weights(int panel) const {
    return reinterpret_cast<typename F::Weights*>(start + bias_bytes()) + ptrdiff_t{panel} * groups;
  }

  void multiply(int panel, const Tiles<F>& band) const {
    if constexpr (requires { typename F::Wide; }) {
      if (band.rows > F::kRows) return multiply_widened<typename F::Wide>(panel, band);
    }
    for_stretches(panel, kStretchBytes / kBytes, [&](int group, int count, const auto* from) {
      band.for_each(group, count, from + count, kBytes,
                    [&](auto rows, auto* inputs, Floats* sums, auto next) {
                      F::template multiply<rows()>(inputs, from, count, sums, next);
                    });
    });
  }

 private:
  static constexpr int kBytes = sizeof(typename F::Weights);

  template <class Body>
  PREFOLD_INLINE void for_stretches(int panel, int most_groups, const Body& body) const {
    const int stretch = ceil_div(groups, ceil_div(groups, most_groups));
    for (int group = 0; group < groups; group += stretch)
      body(group, std::min(stretch, groups - group), weights(panel) + group);
  }

  // Decodes the weights once for all the tiles.
  template <class Wide>
  void multiply_widened(int panel, const Tiles<F>& band) const {
    constexpr int kMostGroups = ceil_div(kWidenedBytes, sizeof(typename Wide::Weights));
    alignas(Floats) typename Wide::Weights wide[kMostGroups];
    for_stretches(panel, kMostGroups, [&](int group, int count, const auto* from) {
      for (int i = 0; i < count; ++i) F::widen(from[i], wide[i]);
      band.for_each(group, count, from + count, kBytes,
                    [&](auto rows, auto* inputs, Floats* sums, auto next) {
                      Wide::template multiply<rows()>(inputs, wide, count, sums, next);
                    });
    });
  }
};

inline void widen_group(Format format, const void* row, int first, int count, float* out) {
  if (format == Format::float32) {
    std::memcpy(out, static_cast<const float*>(row) + first, count * sizeof(float));
    return;
  }
  Half narrow[kGroup] = {};
  std::memcpy(narrow, static_cast<const Half*>(row) + first, count * sizeof(Half));
  if (format == Format::float16) {
    for (int k = 0; k < kGroup; k += kLanes) store(out + k, load(narrow + k));
  } else {
    for (int k = 0; k < kGroup; ++k) out[k] = as<float>(uint32_t{narrow[k].bits} << 16);
  }
}

template <class F>
void pack(ThreadPool& pool, const Source& source, const Packed<F>& packed) {
  pool.run(packed.panels, [&](int panel, int) {
    const auto rows = packed.begin_panel(panel, source.bias);
    for (int group = 0; group < packed.groups; ++group) {
      const int first = group * kGroup, count = std::min(kGroup, packed.places - first);
      for (int column = 0; column < kPanel; ++column) {
        float values[kGroup] = {};
        if (rows[column] >= 0) widen_group(source.format, source.rows[rows[column]], first, count, values);
        F::pack_weights(values, column, packed.weights(panel)[group]);
      }
    }
  });
}

PREFOLD_INLINE void load_group(const float* row, int width, const int32_t* order, int group, Floats* values) {
  const int first = group * kGroup;
  float padded[kGroup];
  const float* from = padded;
  if (order) {
    for (int k = 0; k < kGroup; ++k) padded[k] = order[first + k] < 0 ? 0 : row[order[first + k]];
  } else if (width - first < kGroup) [[unlikely]] {
    std::fill(std::copy_n(row + first, width - first, padded), padded + kGroup, 0.f);
  } else {
    from = row + first;
  }
  for (int v = 0; v < kGroup / kLanes; ++v) values[v] = load(from + v * kLanes);
}

// Norms the rows and stores them as [tile][group], in the pool's shared scratch.
template <class F>
const typename F::Inputs* pack_inputs(ThreadPool& pool, Rows<const float> x, Norm norm, const F format,
                                      const Panels& packed) {
  const int tiles = ceil_div(x.count, F::kRows), groups = packed.groups;
  auto* inputs =
      reinterpret_cast<typename F::Inputs*>(pool.shared_scratch(sizeof(typename F::Inputs) * tiles * groups));
  pool.run(tiles, [&](int tile, int) {
    for (int r = 0; r < std::min(F::kRows, x.count - tile * F::kRows); ++r) {
      const float* row = x[tile * F::kRows + r];
      const float scale = norm.weight ? inverse_rms(row, x.width, norm.epsilon) : 1;
      const auto read_group = [&](int group, Floats* values) PREFOLD_INLINE_LAMBDA {
        load_group(row, x.width, packed.order, group, values);
        if (!norm.weight) return;
        Floats weights[kGroup / kLanes];
        load_group(norm.weight, x.width, packed.order, group, weights);
        for (int v = 0; v < kGroup / kLanes; ++v) values[v] = values[v] * scale * weights[v];
      };
      auto* out = inputs + ptrdiff_t{tile} * groups;
      if constexpr (requires { format.pack_row(read_group, groups, r, out); }) {
        format.pack_row(read_group, groups, r, out);
      } else {
        for (int group = 0; group < groups; ++group) {
          Floats values[kGroup / kLanes];
          read_group(group, values);
          format.pack_inputs(values, r, out[group]);
        }
      }
    }
  });
  return inputs;
}

}  // namespace prefold::PREFOLD_ISA
