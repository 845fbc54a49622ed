// Matrices for the linear tests: numbers that a format holds exactly, and their packing.
#pragma once

#include <algorithm>

#include "tests/harness.h"

namespace prefold::tests {

constexpr int kGroup = 64;  // inputs that share a scale
constexpr Format kFormats[] = {Format::float32, Format::float16, Format::bfloat16,   Format::int16,
                               Format::int8,    Format::int4,    Format::int8_short, Format::int4_short};

inline const char* name_of(Format format) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16",   "int16",
                                    "int8",    "int4",    "int8_short", "int4_short"};
  return kNames[static_cast<int>(format)];
}

inline bool is_integer(Format format) { return format > Format::bfloat16; }
// These hold no table of numbers exactly.
inline bool is_short(Format format) { return format >= Format::int8_short; }

// Multiples of a scale that changes from group to group. One in each group is `-limit` times the scale, so
// rounding recovers them all, and integer formats can be held to the bound of float32.
template <class Level>
Table on_grid(Random& random, int rows, int width, int limit, const Level& level) {
  Table table(rows, width);
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < width; first += kGroup) {
      const int count = std::min(kGroup, width - first), peak = random.below(count);
      const float size = random.between(0.5f, 2) / limit, scale = size * random.sign();
      for (int i = 0; i < count; ++i) table[row][first + i] = scale * (i == peak ? -limit : level());
    }
  }
  return table;
}

inline Table on_even_grid(Random& random, int rows, int width, int limit) {
  return on_grid(random, rows, width, limit, [&] { return random.below(2 * limit + 1) - limit; });
}

inline Table exact_inputs(Random& random, Format format, int rows, int width) {
  if (!is_integer(format)) return Table(rows, width, random);
  return on_even_grid(random, rows, width, format == Format::int16 ? 8191 : 127);
}

inline Table exact_weights(Random& random, Format format, int rows, int width) {
  static constexpr int kLevels[] = {-127, -100, -79, -62, -47, -34, -22, -11, 0, 11, 23, 36, 50, 67, 87, 113};
  if (format == Format::int4)
    return on_grid(random, rows, width, 127, [&] { return kLevels[random.below(16)]; });
  if (is_integer(format)) return on_even_grid(random, rows, width, format == Format::int16 ? 4095 : 127);
  Table table(rows, width, random);
  table.fill([&](int r, int c) -> double {
    if (format == Format::float16) return round_to_half(table[r][c]);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(table[r][c]) &
                                (format == Format::bfloat16 ? ~0xffffu : ~0u));
  });
  return table;
}

// For a finite number that the format holds exactly.
inline uint16_t narrow_bits(float x, Format format) {
  if (format == Format::bfloat16) return std::bit_cast<uint32_t>(x) >> 16;
  const int exponent = x == 0 ? -14 : std::max(std::ilogb(x), -14);
  const auto mantissa = static_cast<int>(std::ldexp(std::abs(x), 10 - exponent));
  return std::signbit(x) << 15 | (((exponent + 14) << 10) + mantissa);
}

class PackedMatrix {
 public:
  PackedMatrix(Test& test, const Table& weights, Format format, const float* bias = nullptr,
               bool gated = false)
      : PackedMatrix(test, weights, is_integer(format) ? Format::float32 : format, format, bias, gated) {}

  PackedMatrix(Test& test, const Table& weights, Format source, Format format, const float* bias, bool gated)
      : kernels_(test.kernels), matrix_{format, weights.width, weights.count / (gated ? 2 : 1), gated} {
    std::vector<std::vector<uint16_t>> narrow(weights.count);
    std::vector<const void*> rows;
    for (int r = 0; r < weights.count; ++r) {
      for (int c = 0; source != Format::float32 && c < weights.width; ++c) {
        narrow[r].push_back(narrow_bits(weights[r][c], source));
      }
      rows.push_back(source == Format::float32 ? static_cast<const void*>(weights[r]) : narrow[r].data());
    }
    pack(test, Source{source, rows, bias});
  }

  PackedMatrix(Test& test, const Matrix& matrix, const BlockSource& source)
      : kernels_(test.kernels), matrix_(matrix) {
    pack(test, source);
  }

  PackedMatrix(const PackedMatrix&) = delete;

  Table dequantise(ThreadPool& pool, const std::vector<int32_t>& outputs) const {
    Table out(static_cast<int>(outputs.size()), matrix_.inputs);
    kernels_.dequantise(pool, matrix_, outputs.data(), out.out());
    return out;
  }

  Table linear(ThreadPool& pool, Rows<const float> x, Norm norm = {}, const Table* add_to = nullptr) const {
    Table out = add_to ? *add_to : Table(x.count, matrix_.outputs);
    kernels_.linear(pool, x, norm, matrix_, out.out(), add_to != nullptr);
    return out;
  }

  std::vector<int32_t> argmax(ThreadPool& pool, Rows<const float> x, Norm norm = {}) const {
    std::vector<int32_t> out(x.count, -2);
    kernels_.linear_argmax(pool, x, norm, matrix_, out.data());
    return out;
  }

  // The columns, and how many of them the screen settled.
  std::pair<std::vector<int32_t>, int> screened_argmax(ThreadPool& pool, Rows<const float> x,
                                                       Norm norm = {}) const {
    std::vector<std::byte> screen(kernels_.screen_bytes(matrix_), std::byte{0xff});
    Matrix screened = matrix_;
    screened.screen = screen.data();
    kernels_.pack_screen(pool, screened);
    std::vector<int32_t> out(x.count, -2);
    const int settled = kernels_.screened_argmax(pool, x, norm, screened, out.data());
    return {out, settled};
  }

 private:
  template <class AnySource>
  void pack(Test& test, const AnySource& source) {
    // No larger than asked for, so that a sanitizer sees an overrun, and NaN wherever packing forgets to
    // write.
    memory_.assign(kernels_.packed_bytes(matrix_), std::byte{0xff});
    matrix_.packed = memory_.data();
    kernels_.pack(test.pool, source, matrix_);
  }

  const Kernels& kernels_;
  Matrix matrix_;
  std::vector<std::byte> memory_;
};

}  // namespace prefold::tests
