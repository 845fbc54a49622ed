// Measures the machine's peak rates.
#pragma once

#include <atomic>

#include "python/device.h"
#include "python/formats.h"

namespace prefold::operations {

inline int64_t multiply_only(Device& device, const std::string& format, int rounds) {
  const Format numbers = format_named(format);
  std::atomic<int64_t> operations = 0;
  device.run("ceiling", [&] {
    device.pool.run(device.pool.size(),
                    [&](int, int) { operations += device.kernels.multiply_only(numbers, rounds); });
  });
  return operations;
}

inline void read_only(Device& device, const py::array& data) {
  const auto bytes = std::as_bytes(span_of<float>(data, "data"));
  const size_t share = bytes.size() / device.pool.size();
  device.run("ceiling", [&] {
    device.pool.run(device.pool.size(),
                    [&](int task, int) { device.kernels.read_only(bytes.subspan(task * share, share)); });
  });
}

}  // namespace prefold::operations
