// Checks the arrays of a quantised matrix against its layout, before a kernel reads them.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/levels.h"
#include "python/arrays.h"

namespace prefold {

// See prefold_native.pyi.
using BlockPart = std::vector<py::array>;
using ScaleNames = std::pair<std::vector<std::string>, int>;
using BlockLayout = std::tuple<int, py::array, int, std::vector<ScaleNames>, std::optional<py::array>>;

inline Number number_named(const std::string& name) {
  static const std::map<std::string, Number> types = {
      {"float32", Number::float32},    {"float16", Number::float16},     {"bfloat16", Number::bfloat16},
      {"float8_e4m3fn", Number::e4m3}, {"float8_e8m0fnu", Number::e8m0}, {"int16", Number::int16},
      {"int8", Number::int8},          {"uint8", Number::uint8}};
  require(types.contains(name), name.c_str(), "is not a type of scale");
  return types.at(name);
}

inline ScaleTypes scale_types_of(const ScaleNames& scales) {
  const auto& [names, span] = scales;
  require((names.size() == 1 || names.size() == 2) && span > 0, "scales",
          "must have a type of value, any type of factor, and a positive span");
  return {number_named(names[0]), names.size() == 2 ? number_named(names[1]) : Number::none, span};
}

struct BlockArguments {
  int columns;
  Blocks blocks;
  const int32_t* order = nullptr;
  std::vector<BlockRow> rows;

  BlockArguments(const std::vector<BlockPart>& parts, const BlockLayout& layout) {
    const auto& [width, numbers, size, types, input_order] = layout;
    // Keeps the places of padded blocks within an int.
    require(width > 0 && width <= 1 << 24 && size > 0, "columns and block size", "are out of range");
    require(types.size() == 1 || types.size() == 2, "layout", "must have scales, and then any offsets");
    const auto levels = levels_of(span_of<float>(numbers, "levels"));
    require(levels.has_value(), "levels", "must be consecutive integers, a table of 16 bytes, or E4M3");
    columns = width;
    blocks = {*levels, std::min(size, width), scale_types_of(types[0]),
              types.size() == 2 ? scale_types_of(types[1]) : ScaleTypes{}, input_order.has_value()};
    if (input_order) set_order(span_of<int32_t>(*input_order, "input_order"));
    for (const BlockPart& part : parts) add(part);
    require(!rows.empty(), "parts", "must not be empty");
  }

 private:
  void set_order(std::span<const int32_t> inputs) {
    require_within(inputs, 0, columns, "input_order");
    std::vector<bool> seen(columns);
    for (const int32_t input : inputs) seen[input] = true;
    require(std::ssize(inputs) == columns && std::find(seen.begin(), seen.end(), false) == seen.end(),
            "input_order", "must name each input once");
    order = inputs.data();
  }

  void add(const BlockPart& part) {
    size_t used = 0;
    const auto next = [&](int bytes) -> Rows<const uint8_t> {
      if (bytes == 0) return {};
      require(used < part.size(), "a part", "has too few arrays for its layout");
      const auto array = rows_of<const uint8_t>(part[used++], "parts");
      require(array.count == part[0].shape(0) && array.width == bytes, "a part",
              "has an array whose shape does not fit its layout");
      return array;
    };
    const int count = (columns - 1) / blocks.size + 1;
    const auto scales_of = [&](const ScaleTypes& types) {
      return std::array{next(count * size_of(types.values)),
                        next(((count - 1) / types.span + 1) * size_of(types.factors))};
    };
    const auto codes = next((columns * blocks.levels.bits + 7) / 8);
    const auto scales = scales_of(blocks.scales), offsets = scales_of(blocks.offsets);
    require(used == part.size(), "a part", "has too many arrays for its layout");
    for (int row = 0; row < codes.count; ++row)
      rows.push_back({codes[row], {scales[0][row], scales[1][row]}, {offsets[0][row], offsets[1][row]}});
  }
};

}  // namespace prefold
