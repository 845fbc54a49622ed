// Moves rows to their experts, and back.
#pragma once

#include <algorithm>

#include "python/device.h"

namespace prefold::operations {

inline py::array gather(Device& device, const py::array& x, const py::array& rows) {
  const auto from = rows_of<const float>(x, "x");
  const auto chosen = span_of<int32_t>(rows, "rows");
  require_within(chosen, 0, from.count, "rows");
  const py::array result = device.activations(static_cast<int>(chosen.size()), from.width);
  const auto out = rows_of<float>(result, "out");
  device.run("route", [&] {
    device.pool.run(out.count, [&](int row, int) { std::copy_n(from[chosen[row]], from.width, out[row]); });
  });
  return result;
}

inline void scatter_add(Device& device, const py::array& x, const py::array& weights, const py::array& rows,
                        const py::array& add_to) {
  const auto from = rows_of<const float>(x, "x");
  const auto factors = span_of<float>(weights, "weights");
  const auto chosen = span_of<int32_t>(rows, "rows");
  const auto out = rows_of<float>(add_to, "add_to");
  require(std::ssize(chosen) == from.count && factors.size() == chosen.size() && from.width == out.width, "x",
          "must be as wide as add_to, with a weight and a place for each row");
  require_within(chosen, 0, out.count, "rows");
  require(std::adjacent_find(chosen.begin(), chosen.end(), std::greater_equal()) == chosen.end(), "rows",
          "must ascend");
  device.run("route", [&] {
    device.pool.run(from.count, [&](int row, int) {
      float* total = out[chosen[row]];
      std::transform(from[row], from[row] + from.width, total, total,
                     [factor = factors[row]](float value, float sum) { return sum + value * factor; });
    });
  });
}

}  // namespace prefold::operations
