// Packs weights and inputs in the order that the matrix kernels read them. A packed matrix is its bias, then
// its weights by panel (output columns computed together) and by group (64 inputs).
#pragma once

#include "kernels/float_formats.h"
#include "kernels/integer_formats.h"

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
      return body(IntegerFormat<Int4Codes>{});
    case Format::float32:
      break;
  }
  return body(FloatFormat<float>{});
}

template <class F>
struct Packed {
  int panel_outputs;  // a gated panel holds half as many: their gates, then their values
  int panels, groups;
  std::byte* start;

  explicit Packed(const Matrix& matrix)
      : panel_outputs(matrix.gated ? kPanel / 2 : kPanel),
        panels(ceil_div(matrix.outputs, panel_outputs)),
        groups(ceil_div(matrix.inputs, kGroup)),
        start(matrix.packed) {}

  size_t bias_bytes() const { return size_t{sizeof(float)} * round_up(panels * kPanel, 16); }
  size_t bytes() const { return bias_bytes() + sizeof(typename F::Weights) * panels * groups; }
  float* bias(int panel) const { return reinterpret_cast<float*>(start) + panel * kPanel; }
  typename F::Weights* weights(int panel) const {
    return reinterpret_cast<typename F::Weights*>(start + bias_bytes()) + ptrdiff_t{panel} * groups;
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
void pack(ThreadPool& pool, const Source& source, const Matrix& matrix) {
  const Packed<F> packed(matrix);
  pool.run(packed.panels, [&](int panel, int) {
    int rows[kPanel];
    for (int column = 0; column < kPanel; ++column) {
      const int output = panel * packed.panel_outputs + column % packed.panel_outputs;
      rows[column] = output < matrix.outputs ? output + column / packed.panel_outputs * matrix.outputs : -1;
      packed.bias(panel)[column] = source.bias && rows[column] >= 0 ? source.bias[rows[column]] : 0;
    }
    for (int group = 0; group < packed.groups; ++group) {
      const int first = group * kGroup, count = std::min(kGroup, matrix.inputs - first);
      for (int column = 0; column < kPanel; ++column) {
        float values[kGroup] = {};
        if (rows[column] >= 0) widen_group(source.format, source.rows[rows[column]], first, count, values);
        F::pack_weights(values, column, packed.weights(panel)[group]);
      }
    }
  });
}

PREFOLD_INLINE void load_group(const float* from, int count, Floats* values) {
  float padded[kGroup];
  if (count < kGroup) [[unlikely]] {
    std::fill(std::copy_n(from, count, padded), padded + kGroup, 0.f);
    from = padded;
  }
  for (int v = 0; v < kGroup / kLanes; ++v) values[v] = load(from + v * kLanes);
}

// Norms the rows and stores them as [tile][group], in the pool's shared scratch.
template <class F>
const typename F::Inputs* pack_inputs(ThreadPool& pool, Rows<const float> x, Norm norm) {
  const int tiles = ceil_div(x.count, F::kRows), groups = ceil_div(x.width, kGroup);
  auto* inputs =
      reinterpret_cast<typename F::Inputs*>(pool.shared_scratch(sizeof(typename F::Inputs) * tiles * groups));
  pool.run(tiles, [&](int tile, int) {
    for (int r = 0; r < std::min(F::kRows, x.count - tile * F::kRows); ++r) {
      const float* row = x[tile * F::kRows + r];
      const float scale = norm.weight ? inverse_rms(row, x.width, norm.epsilon) : 1;
      for (int group = 0; group < groups; ++group) {
        Floats values[kGroup / kLanes];
        const int first = group * kGroup;
        load_group(row + first, x.width - first, values);
        if (norm.weight) {
          Floats weights[kGroup / kLanes];
          load_group(norm.weight + first, x.width - first, weights);
          for (int v = 0; v < kGroup / kLanes; ++v) values[v] = values[v] * scale * weights[v];
        }
        F::pack_inputs(values, r, inputs[ptrdiff_t{tile} * groups + group]);
      }
    }
  });
  return inputs;
}

}  // namespace prefold::PREFOLD_ISA
