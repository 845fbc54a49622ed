// Checks the arguments of the recurrent kernels, and turns them into plain views.
#pragma once

#include <optional>
#include <tuple>

#include "python/arrays.h"

namespace prefold {

using ArrayPair = std::pair<py::array, py::array>;
// Queries, keys, values, steps and the gate.
using ScanInputs = std::tuple<py::array, py::array, py::array, py::array, py::array>;
// The fields of `pipeline.backends.recurrence.Scan`.
using ScanWeights = std::tuple<int, py::array, py::array, py::array, float, std::pair<float, float>>;

inline States states_of(const py::array& slots, const py::array& spans, int tokens, int64_t state_size) {
  const auto table = rows_of<const int32_t>(spans, "spans");
  require(table.width == 4 && spans.flags() & py::array::c_style, "spans", "must be a dense [spans, 4]");
  const States states{rows_of<float>(slots, "states"),
                      {reinterpret_cast<const Span*>(table.data), static_cast<size_t>(table.count)}};
  require(states.slots.width == state_size, "states", "must have a row of the layer's size for each slot");
  int end = 0;
  for (int i = 0; i < table.count; ++i) {
    const Span& span = states.spans[i];
    require(span.first == end && span.end > end, "spans", "must follow each other, and not be empty");
    require_within({table[i] + 2, 2}, kNoState, states.slots.count, "spans");
    end = span.end;
  }
  require(end == tokens, "spans", "must cover the tokens");
  return states;
}

inline Convolution convolution_of(const py::array& x, const py::array& taps, const py::array& bias,
                                  const std::optional<ArrayPair>& gates) {
  const auto rows = rows_of<float>(x, "x");
  Convolution layer{rows, rows_of<const float>(taps, "taps"), sized_floats(bias, rows.width, "bias")};
  require(layer.taps.count > 0 && layer.taps.count <= 1 << 16 && layer.taps.width == rows.width, "taps",
          "must be [taps, channels]");
  if (gates) {
    layer.input_gates = shaped_rows<const float>(gates->first, rows.count, rows.width, "gates");
    layer.output_gates = shaped_rows<const float>(gates->second, rows.count, rows.width, "gates");
  }
  return layer;
}

// All that the two kinds of scan share.
inline Scan scan_of(const ScanInputs& inputs, const ScanWeights& weights) {
  const auto& [queries, keys, values, steps, gate] = inputs;
  const auto& [key_heads, rates, step_bias, norm_weight, norm_epsilon, limits] = weights;
  Scan scan{};
  scan.values = rows_of<const float>(values, "values");
  scan.queries = rows_of<float>(queries, "queries");
  scan.steps = rows_of<const float>(steps, "steps");
  const int tokens = scan.values.count, heads = scan.heads();
  require(scan.queries.count == tokens && scan.steps.count == tokens, "queries and steps",
          "must have a row for each token");
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "key_heads", "must divide the heads");
  require(scan.queries.width % key_heads == 0 && scan.values.width % heads == 0, "queries and values",
          "must hold whole heads");
  scan.keys = shaped_rows<float>(keys, tokens, scan.queries.width, "keys");
  scan.gate = shaped_rows<const float>(gate, tokens, scan.values.width, "gate");
  scan.key_heads = key_heads;
  scan.rates = sized_floats(rates, heads, "rates");
  scan.step_bias = sized_floats(step_bias, heads, "step_bias");
  scan.norm = {sized_floats(norm_weight, scan.values.width, "norm_weight"), norm_epsilon};
  std::tie(scan.least_step, scan.most_step) = limits;
  require(scan.least_step <= scan.most_step, "step_limits", "must be in order");
  return scan;
}

}  // namespace prefold
