// The norms, activations and attention of encoders.
#pragma once

#include <cmath>

#include "python/device.h"
#include "python/encoder_arguments.h"

namespace prefold::operations {

inline void gelu(Device& device, const py::array& x) {
  const auto rows = rows_of<float>(x, "x");
  device.run("gelu", [&] {
    device.pool.run(rows.count, [&](int row, int) {
      for (float& value : std::span(rows[row], rows.width))
        value *= 0.5f * (1 + std::erf(value * 0.70710678f));
    });
  });
}

inline py::array attend_texts(Device& device, const py::array& qkv, const py::array& lengths, int heads,
                              int kv_heads, float scale, std::optional<int> radius,
                              const std::optional<py::array>& bias) {
  const TextAttention attention = text_attention_of(qkv, lengths, heads, kv_heads, scale, radius, bias);
  const py::array result = device.activations(attention.qkv.count, heads * attention.head_size);
  const auto out = rows_of<float>(result, "out");
  device.run("attend", [&] { device.kernels.attend_texts(device.pool, attention, out); });
  return result;
}

inline py::array normalise(Device& device, const py::array& x, const py::array& weight, float epsilon,
                           const std::optional<py::array>& bias, const std::optional<py::array>& add_to) {
  const auto rows = rows_of<const float>(x, "x");
  const Norm norm{sized_floats(weight, rows.width, "weight"), epsilon};
  const float* shifts = bias ? sized_floats(*bias, rows.width, "bias") : nullptr;
  const py::array result = add_to ? *add_to : device.activations(rows.count, rows.width);
  const auto out = shaped_rows<float>(result, rows.count, rows.width, "add_to");
  device.run("normalise",
             [&] { device.kernels.normalise(device.pool, rows, norm, shifts, out, add_to.has_value()); });
  return result;
}

inline void activate(Device& device, const py::array& x, const std::string& name, bool gated) {
  const auto rows = rows_of<float>(x, "x");
  const Activation activation = activation_named(name);
  require(!gated || rows.width % 2 == 0, "x", "needs as many gates as values");
  device.run("activate", [&] { device.kernels.activate(device.pool, rows, activation, gated); });
}

}  // namespace prefold::operations
