// Random quantised matrices for the tests, as a checkpoint would hold them, with the weights that they stand
// for.
#pragma once

#include <list>

#include "kernels/levels.h"
#include "tests/matrices.h"

namespace prefold::tests {

struct BlockLayout {
  const char* name;
  std::vector<float> levels;
  int size;
  ScaleTypes scales, offsets = {};
  bool reordered = false;
};

inline std::vector<float> integers(int bits, int zero) {
  std::vector<float> levels;
  for (int code = 0; code < 1 << bits; ++code) levels.push_back(static_cast<float>(code - zero));
  return levels;
}

inline float e4m3(int byte) {
  const float fraction = static_cast<float>(byte & 7) / 8;
  const int exponent = byte >> 3 & 15;
  const float size = (byte & 127) == 127 ? 0
                     : exponent          ? std::ldexp(1 + fraction, exponent - 7)
                                         : fraction / 64;
  return byte & 128 ? -size : size;
}

class BlockMatrix {
 public:
  Table weights;
  std::vector<int32_t> order;

  // `code` gives the code at a row and column.
  template <class Code>
  BlockMatrix(Random& random, const BlockLayout& layout, int rows, int columns, const Code& code)
      : weights(rows, columns),
        order(random.permutation(columns)),
        blocks_{levels_of(layout.levels).value(), std::min(layout.size, columns), layout.scales,
                layout.offsets, layout.reordered} {
    if (!layout.reordered) std::sort(order.begin(), order.end());
    const int bits = blocks_.levels.bits, count = (columns - 1) / blocks_.size + 1;
    for (int row = 0; row < rows; ++row) {
      std::vector<double> scales(count, 1), offsets(count, layout.offsets.values != Number::none);
      auto& codes = arrays_.emplace_back((columns * bits + 7) / 8);
      rows_.push_back(
          {codes.data(), draw(random, layout.scales, scales), draw(random, layout.offsets, offsets)});
      for (int column = 0; column < columns; ++column) {
        const int own = code(row, column), block = column / blocks_.size;
        for (int bit = 0, at = column * bits; bit < bits; ++bit, ++at)
          codes[at / 8] |= (own >> bit & 1) << at % 8;
        weights[row][order[column]] = static_cast<float>(layout.levels[own] * scales[block] + offsets[block]);
      }
    }
  }

  BlockMatrix(Random& random, const BlockLayout& layout, int rows, int columns)
      : BlockMatrix(random, layout, rows, columns,
                    [&](int, int) { return random.below(static_cast<int>(layout.levels.size())); }) {}

  PackedMatrix packed(Test& test, Format inputs, const float* bias = nullptr, bool gated = false) const {
    return {test,
            {inputs, weights.width, weights.count / (gated ? 2 : 1), gated, blocks_},
            BlockSource{rows_, blocks_.reordered ? order.data() : nullptr, bias}};
  }

  // Inputs that rounding recovers: every group that the kernels can form has a peak of 127.
  Table exact_inputs(Random& random, int rows) const {
    Table x(rows, weights.width);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < x.width; ++column)
        x[row][order[column]] = column % blocks_.size % 16 ? random.below(255) - 127 : 127;
    }
    return x;
  }

 private:
  // Numbers of few bits, so that a weight is exact in float32.
  static float draw(Random& random, Number type, uint8_t* out) {
    const int whole = random.below(256) - 128;
    const auto put = [&](auto bits, float value) { return std::memcpy(out, &bits, sizeof bits), value; };
    const float small = static_cast<float>(whole / 8) / 16;
    switch (type) {
      case Number::float32:
        return put(small, small);
      case Number::float16:
        return put(narrow_bits(small, Format::float16), small);
      case Number::bfloat16:
        return put(narrow_bits(small, Format::bfloat16), small);
      case Number::e4m3:
        return put(static_cast<uint8_t>(whole & ~2), e4m3(whole & 253));
      case Number::e8m0:
        return put(static_cast<uint8_t>(127 + whole / 16), std::ldexp(1.f, whole / 16));
      case Number::int16:
        return put(static_cast<int16_t>(2 * whole), static_cast<float>(2 * whole));
      case Number::int8:
        return put(static_cast<int8_t>(whole), static_cast<float>(whole));
      default:
        return put(static_cast<uint8_t>(whole), static_cast<float>(whole & 255));
    }
  }

  // Multiplies each block's product by what it draws.
  BlockRow::Scales draw(Random& random, const ScaleTypes& types, std::vector<double>& products) {
    const auto draw_each = [&](Number type, size_t span) -> const uint8_t* {
      if (type == Number::none) return nullptr;
      auto& bytes = arrays_.emplace_back(((products.size() - 1) / span + 1) * size_of(type));
      float number = 0;
      for (size_t block = 0; block < products.size(); ++block) {
        if (block % span == 0) number = draw(random, type, &bytes[block / span * size_of(type)]);
        products[block] *= number;
      }
      return bytes.data();
    };
    return {draw_each(types.values, 1), draw_each(types.factors, types.span)};
  }

  Blocks blocks_;
  std::list<std::vector<uint8_t>>
      arrays_;  // each no longer than it must be, so that a sanitizer sees an overrun
  std::vector<BlockRow> rows_;
};

}  // namespace prefold::tests
