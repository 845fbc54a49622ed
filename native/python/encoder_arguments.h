// Checks the arguments of a text encoder's kernels, and turns them into plain views.
#pragma once

#include <map>
#include <optional>

#include "python/arrays.h"

namespace prefold {

inline Activation activation_named(const std::string& name) {
  static const std::map<std::string, Activation> activations = {{"gelu", Activation::gelu},
                                                                {"gelu_tanh", Activation::gelu_tanh},
                                                                {"relu", Activation::relu},
                                                                {"silu", Activation::silu}};
  require(activations.contains(name), name.c_str(), "is not an activation");
  return activations.at(name);
}

inline TextAttention text_attention_of(const py::array& qkv, const py::array& lengths, int heads,
                                       int kv_heads, float scale, std::optional<int> radius,
                                       const std::optional<py::array>& bias) {
  const auto rows = rows_of<const float>(qkv, "qkv");
  require(kv_heads > 0 && heads > 0 && heads <= 1 << 16 && heads % kv_heads == 0, "kv_heads",
          "must divide the heads");
  const int all_heads = heads + 2 * kv_heads;
  require(rows.width > 0 && rows.width <= 1 << 24 && rows.width % all_heads == 0, "qkv",
          "must hold whole heads of queries, keys and values");
  const auto texts = span_of<int32_t>(lengths, "lengths");
  require_within(texts, 1, 1 << 30, "lengths");
  int64_t tokens = 0;
  int longest = 1;
  for (const int length : texts) {
    tokens += length;
    longest = std::max(longest, length);
  }
  require(tokens == rows.count, "lengths", "must add up to the rows of qkv");
  require(radius.value_or(0) >= 0, "radius", "must not be negative");
  TextAttention attention{rows,
                          texts,
                          heads,
                          kv_heads,
                          rows.width / all_heads,
                          scale,
                          std::min(radius.value_or(longest), longest - 1)};
  if (bias) {
    attention.bias = rows_of<const float>(*bias, "bias");
    require(attention.bias.count == heads && attention.bias.width % 2 == 1 &&
                attention.bias.width / 2 >= attention.radius,
            "bias", "must be [heads, an odd number of distances], and reach across the longest text");
  }
  return attention;
}

}  // namespace prefold
