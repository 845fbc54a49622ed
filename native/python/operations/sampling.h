// Draws tokens from logits.
#pragma once

#include <cmath>
#include <tuple>

#include "python/device.h"

namespace prefold::operations {

using DrawTuple = std::tuple<float, int, float, float, float, double, std::vector<int32_t>>;

inline py::tuple sample(Device& device, const py::array& logits, const std::vector<DrawTuple>& settings,
                        int top, const std::vector<py::bytes>& masks, const std::vector<bool>& processed) {
  const auto rows = rows_of<const float>(logits, "logits");
  require(std::ssize(settings) == rows.count, "draws", "must have one entry for each row");
  require(rows.width > 0 && top >= 0 && top <= rows.width, "top", "must be within the vocabulary");
  std::vector<Draw> draws;
  for (const auto& [temperature, top_k, top_p, min_p, penalty, uniform, seen] : settings) {
    require(temperature >= 0 && std::isfinite(temperature) && top_p >= 0 && top_p <= 1 && min_p <= 1 &&
                penalty > 0,
            "draws", "has a setting out of range");
    require_within(seen, 0, rows.width, "seen");
    draws.push_back({temperature, top_k, top_p, min_p, penalty, uniform, seen});
  }
  require(masks.empty() || masks.size() == draws.size(), "masks", "must have one entry for each row");
  for (size_t row = 0; row < masks.size(); ++row) {
    const auto allowed = draws[row].allowed = std::string_view(masks[row]);
    require(allowed.empty() || std::ssize(allowed) == (rows.width + 31) / 32 * 4, "a mask",
            "must have a bit for each token, in whole words of 32");
  }
  require(processed.empty() || processed.size() == draws.size(), "processed",
          "must have one entry for each row");
  for (size_t row = 0; row < processed.size(); ++row) draws[row].processed = processed[row];
  py::array_t<int32_t> tokens(rows.count), top_tokens({rows.count, top});
  py::array_t<float> logprobs(rows.count), top_logprobs({rows.count, top});
  const Choices out{tokens.mutable_data(), logprobs.mutable_data(), rows_of<int32_t>(top_tokens, "top"),
                    rows_of<float>(top_logprobs, "top")};
  device.run("sample", [&] { device.kernels.sample(device.pool, rows, draws.data(), out); });
  return py::make_tuple(tokens, logprobs, top_tokens, top_logprobs);
}

}  // namespace prefold::operations
