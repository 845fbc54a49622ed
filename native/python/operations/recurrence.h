// The layers that keep a recurrent state.
#pragma once

#include "python/device.h"
#include "python/recurrent_arguments.h"

namespace prefold::operations {

// As `touch`, for the pools of recurrent states.
inline void touch_rows(Device& device, const std::vector<py::array>& arrays, const py::array& rows) {
  const auto chosen = span_of<int32_t>(rows, "rows");
  std::vector<Rows<float>> layers;
  for (const py::array& array : arrays)
    require_within(chosen, 0, layers.emplace_back(rows_of<float>(array, "arrays")).count, "rows");
  device.run("touch", [&] {
    device.pool.run(static_cast<int>(layers.size()), [&](int layer, int) {
      for (const int32_t row : chosen) touch_pages(layers[layer][row], layers[layer].width * sizeof(float));
    });
  });
}

inline void convolve(Device& device, const py::array& states, const py::array& spans, const py::array& x,
                     const py::array& taps, const py::array& bias, const std::optional<ArrayPair>& gates) {
  const Convolution layer = convolution_of(x, taps, bias, gates);
  const States slots = states_of(states, spans, layer.x.count, int64_t{layer.taps.count - 1} * layer.x.width);
  device.run("convolve", [&] { device.kernels.convolve(device.pool, layer, slots); });
}

inline py::array run_scan(Device& device, std::string_view kernel, const Scan& scan, const py::array& states,
                          const py::array& spans) {
  const States slots =
      states_of(states, spans, scan.values.count, int64_t{scan.key_size()} * scan.values.width);
  const py::array result = device.activations(scan.values.count, scan.values.width);
  const auto out = rows_of<float>(result, "out");
  device.run(kernel, [&] { device.kernels.scan(device.pool, scan, slots, out); });
  return result;
}

inline py::array gated_delta(Device& device, const py::array& states, const py::array& spans,
                             const ScanInputs& inputs, const ScanWeights& weights, const py::array& strengths,
                             float length_epsilon) {
  Scan scan = scan_of(inputs, weights);
  scan.strengths = shaped_rows<const float>(strengths, scan.values.count, scan.heads(), "strengths");
  scan.length_epsilon = length_epsilon;
  return run_scan(device, "gated_delta", scan, states, spans);
}

inline py::array mamba2(Device& device, const py::array& states, const py::array& spans,
                        const ScanInputs& inputs, const ScanWeights& weights, const py::array& skip) {
  Scan scan = scan_of(inputs, weights);
  scan.skip = sized_floats(skip, scan.heads(), "skip");
  return run_scan(device, "mamba2", scan, states, spans);
}

}  // namespace prefold::operations
