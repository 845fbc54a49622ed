// The greedy head's screen.
#pragma once

#include <optional>

#include "python/device.h"

namespace prefold::operations {

inline std::optional<OwnedScreen> screen(Device& device, const OwnedMatrix& matrix, size_t most_bytes) {
  device.require_own(matrix);
  const size_t bytes = matrix.parts.size() == 1 ? device.kernels.screen_bytes(matrix.parts[0]) : 0;
  if (bytes == 0 || bytes > most_bytes) return {};
  OwnedScreen result{matrix, Region(bytes)};
  device.interleave(result.memory);
  result.matrix.parts[0].screen = result.memory.data();
  device.run("linear_argmax", [&] { device.kernels.pack_screen(device.pool, result.matrix.parts[0]); });
  return result;
}

inline std::pair<py::array, int> screened_argmax(Device& device, const py::array& x,
                                                 const OwnedScreen& screen, const OwnedNorm* norm) {
  const auto rows = device.inputs_for(x, screen.matrix);
  const Norm scale = view(norm, rows.width);
  py::array_t<int32_t> result(rows.count);
  int32_t* out = result.mutable_data();
  int settled = 0;
  device.run("linear_argmax", [&] {
    settled = device.kernels.screened_argmax(device.pool, rows, scale, screen.matrix.parts[0], out);
  });
  return {result, settled};
}

}  // namespace prefold::operations
