// Runs many dense layers in one call.
#pragma once

#include <algorithm>
#include <chrono>

#include "python/dense_layer.h"
#include "python/operations/matrices.h"

namespace prefold::operations {

// A large model's step takes many seconds, so Python's signal handlers get a turn now and then.
template <class Body>
void run_each(Device& device, const std::vector<const DenseLayer*>& layers, const Body& body) {
  for (auto next = layers.begin(); next != layers.end();) {
    if (PyErr_CheckSignals()) throw py::error_already_set();
    device.without_gil([&] {
      const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
      do body(**next++);
      while (next != layers.end() && std::chrono::steady_clock::now() < until);
    });
  }
}

inline void run_layers(Device& device, const py::array& x, const std::vector<const DenseLayer*>& layers,
                       const py::array& angles, const py::array& slots, const py::array& copy_from,
                       const py::array& copy_to, const AttentionPlan& plan) {
  const auto stream = rows_of<float>(x, "x");
  require(!layers.empty(), "layers", "must not be empty");
  for (const DenseLayer* layer : layers) {
    require(layer && layer->has_shape_of(*layers[0]), "layers", "must have one shape");
    device.require_own(layer->qkv);
  }
  const DenseLayer& shape = *layers[0];
  require(stream.width == shape.qkv.inputs, "x", "must be as wide as the layers");
  std::vector<py::array> loans;
  const auto borrow = [&](int width) {
    return rows_of<float>(loans.emplace_back(device.activations(stream.count, width)), "out");
  };
  // Widths are often multiples of a page, so a spare cache line keeps the rows out of each other's cache
  // sets.
  const auto borrow_spaced = [&](int width) {
    Rows<float> rows = borrow(width + 16);
    rows.width = width;
    return rows;
  };
  const Rows<float> qkv = borrow_spaced(shape.qkv.outputs), attended = borrow_spaced(shape.output.inputs),
                    inner = borrow_spaced(shape.down.inputs);
  const bool needs_room =
      std::any_of(layers.begin(), layers.end(), [](auto* layer) { return layer->gate_up.gates_later(); });
  float* room = needs_room ? borrow(2 * inner.width).data : nullptr;
  CacheWrite write = cache_write_of(shape.cache, qkv, angles, slots, copy_from, copy_to);
  const Attention attention =
      attention_of(shape.cache, {qkv.data, qkv.count, attended.width, qkv.stride}, plan);

  run_each(device, layers, [&](const DenseLayer& layer) {
    const auto linear = [&](Rows<float> in, const OwnedNorm* norm, const OwnedMatrix& matrix, Rows<float> out,
                            bool adds) {
      device.timed("linear", [&] {
        multiply(device, {in.data, in.count, in.width, in.stride}, view(norm, in.width), matrix, out, adds,
                 room);
      });
    };
    layer.set_norms(write);
    linear(stream, &layer.attention_norm, layer.qkv, qkv, false);
    device.timed("write_cache", [&] { device.kernels.write_cache(device.pool, write, layer.cache); });
    device.timed("attend", [&] { device.kernels.attend(device.pool, attention, layer.cache, attended); });
    linear(attended, nullptr, layer.output, stream, true);
    linear(stream, &layer.mlp_norm, layer.gate_up, inner, false);
    linear(inner, nullptr, layer.down, stream, true);
  });
}

}  // namespace prefold::operations
