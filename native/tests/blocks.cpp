// Tests of the products with quantised blocks, over every width of code and type of scale.
#include "tests/block_matrices.h"

namespace prefold::tests {
namespace {

std::vector<BlockLayout> layouts() {
  using enum Number;
  constexpr int kRow = 1 << 30;
  const std::vector<float> fp4 = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
  const std::vector<float> uneven = {-128, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  127};
  std::vector<float> fp8;
  for (int code = 0; code < 256; ++code) fp8.push_back(tests::e4m3(code));
  return {{"1 bit", integers(1, 0), 128, {float16}, {float16}},
          {"2 bits", integers(2, 0), 16, {uint8, float16, 16}, {uint8, float16, 16}},
          {"3 bits, padded blocks", integers(3, 4), 24, {int8, float16, 3}},
          {"4 bits", integers(4, 0), 32, {uint8, float16, 8}, {uint8, float16, 8}},
          {"4 bits, reordered", integers(4, 8), 96, {bfloat16}, {}, true},
          {"4 bits, far from zero", integers(4, -3), 32, {float16}},
          {"4 bits, padded and reordered", integers(4, 1), 5, {float32}, {float32}, true},
          {"5 bits", integers(5, 0), 32, {uint8, float16, 4}, {uint8, float16, 4}},
          {"5 bits, centred", integers(5, 16), 32, {float16}},
          {"6 bits", integers(6, 0), 64, {bfloat16}, {bfloat16}},
          {"6 bits, centred", integers(6, 32), 16, {int8, float16, 16}},
          {"7 bits", integers(7, 64), 48, {float32}},
          {"8 bits", integers(8, 0), 512, {float16}, {int16, float16, 1}},
          {"8 bits, by row", integers(8, 128), kRow, {bfloat16}},
          {"FP4", fp4, 32, {e8m0}},
          {"FP4, with a factor for the row", fp4, 16, {e4m3, float32, kRow}},
          {"uneven", uneven, 32, {int8, float16, 8}},
          {"FP8", fp8, 128, {float32}}};
}

std::vector<Format> input_formats(const BlockLayout& layout) {
  if (levels_of(layout.levels)->kind == Levels::e4m3) return {Format::float32};
  return {Format::float32, Format::int8};
}

// A level and its offset may cancel, so the bound goes by a row's largest weight.
void check_product(Test& test, const BlockMatrix& matrix, const Table& x, Format format) {
  const Table out = matrix.packed(test, format).linear(test.pool, x.in());
  for (int c = 0; c < out.width; ++c) {
    for (int r = 0; r < x.count; ++r) {
      double sum = 0, inputs = 0, peak = 0;
      for (int i = 0; i < x.width; ++i) {
        sum += double{x[r][i]} * matrix.weights[c][i];
        inputs += std::abs(x[r][i]);
        peak = std::max<double>(peak, std::abs(matrix.weights[c][i]));
      }
      test.near("product", out[r][c], sum, 64 * kRoundoff * inputs * peak);
    }
  }
  test.gaps_untouched(out);
}

PREFOLD_TEST(blocks_keep_every_weight) {
  for (const BlockLayout& layout : layouts()) {
    for (const auto& [rows, columns] : {std::pair{1, 1}, {66, 77}, {3, 256}, {2, 1101}}) {
      test.describe(layout.name, rows, columns);
      const BlockMatrix matrix(test.random, layout, rows, columns);
      const auto outputs = test.random.permutation(rows);
      const Table out = matrix.packed(test, Format::float32).dequantise(test.pool, outputs);
      for (int r = 0; r < rows; ++r) {
        for (int c = 0; c < columns; ++c) test.equal("weight", out[r][c], matrix.weights[outputs[r]][c]);
      }
      test.gaps_untouched(out);
    }
  }
}

PREFOLD_TEST(block_products_match_reference) {
  for (const BlockLayout& layout : layouts()) {
    for (const auto& [rows, inputs, outputs] : {std::array{1, 321, 66}, {8, 17, 5}, {7, 2200, 3}}) {
      const BlockMatrix matrix(test.random, layout, outputs, inputs);
      for (const Format format : input_formats(layout)) {
        test.describe(layout.name, name_of(format), rows, inputs, outputs);
        check_product(test, matrix, matrix.exact_inputs(test.random, rows), format);
      }
    }
  }
}

// Each output has one code throughout, and each row one peak, so the sums of 16 bits are as large as they can
// be.
PREFOLD_TEST(block_products_survive_the_largest_integer_sums) {
  for (const BlockLayout& layout : layouts()) {
    const int last = static_cast<int>(layout.levels.size()) - 1, codes[] = {0, last / 2, last};
    const BlockMatrix matrix(test.random, layout, 3, 128, [&](int row, int) { return codes[row]; });
    for (const int rows : {4, 8}) {
      test.describe(layout.name, rows);
      Table x(rows, 128);
      x.fill([](int r, int i) { return (r % 2 ? -1 : 1) * (r & i & 2 ? -1 : 1); });
      check_product(test, matrix, x, input_formats(layout).back());
    }
  }
}

PREFOLD_TEST(block_products_fuse_as_a_float_matrix_does) {
  for (const BlockLayout& layout : layouts()) {
    if (layout.reordered || layout.size % 16) continue;  // these sum in another order
    test.describe(layout.name);
    const BlockMatrix matrix(test.random, layout, 70, 130);
    const Table x(3, 130, test.random), scales(1, 130, test.random), bias(1, 70, test.random);
    const Table before(3, 35, test.random);
    const Norm norm{scales[0], 0.01f};
    const Table out =
        matrix.packed(test, Format::float32, bias[0], true).linear(test.pool, x.in(), norm, &before);
    const Table expected = PackedMatrix(test, matrix.weights, Format::float32, bias[0], true)
                               .linear(test.pool, x.in(), norm, &before);
    for (int r = 0; r < x.count; ++r) test.same_bits("product", out[r], expected[r], out.width);
  }
}

PREFOLD_TEST(block_bits_ignore_batch_and_threads) {
  ThreadPool one(1), three(3);
  for (const BlockLayout& layout : layouts()) {
    const BlockMatrix blocks(test.random, layout, 10, 333);
    const Table scales(1, 333, test.random), bias(1, 10, test.random);
    const Norm norm{scales[0], 1e-6f};
    Table x(28, 333, test.random);
    x[12][5] = kNaN;
    for (const Format format : input_formats(layout)) {
      test.describe(layout.name, name_of(format));
      const PackedMatrix matrix = blocks.packed(test, format, bias[0]);
      const Table all = matrix.linear(three, x.in(), norm);
      for (int first = 0, count = 1; first < x.count; first += count++) {
        const Table part = matrix.linear(one, x.in(first, count), norm);
        for (int r = 0; r < count; ++r) {
          test.equal("finite", std::isfinite(part[r][0]), first + r != 12);
          if (first + r != 12) test.same_bits("product", part[r], all[first + r], all.width);
        }
      }
    }
  }
}

PREFOLD_TEST(extension_matches_in_blocks) {
  Test ordinary(*ordinary_of(test.kernels), test.pool);
  for (const BlockLayout& layout : layouts()) {
    const BlockMatrix blocks(test.random, layout, 20, 600);
    const Format format = input_formats(layout).back();
    const PackedMatrix matrix = blocks.packed(test, format), reference = blocks.packed(ordinary, format);
    for (const int rows : {1, 2, 3, 4, 21}) {
      test.describe(layout.name, rows);
      const Table x(rows, 600, test.random);
      const Table out = matrix.linear(test.pool, x.in()), expected = reference.linear(test.pool, x.in());
      for (int r = 0; r < rows; ++r) test.same_bits("product", out[r], expected[r], out.width);
    }
  }
}

PREFOLD_TEST(gate_matches_the_fused_one) {
  const Table x(3, 20, test.random), weights(70, 20, test.random), before(3, 35, test.random);
  const Table both = PackedMatrix(test, weights, Format::float32).linear(test.pool, x.in());
  for (const bool adds : {false, true}) {
    const Table fused = PackedMatrix(test, weights, Format::float32, nullptr, true)
                            .linear(test.pool, x.in(), {}, adds ? &before : nullptr);
    Table out = before;
    test.kernels.gate(test.pool, both.in(), out.out(), adds);
    for (int r = 0; r < x.count; ++r) test.same_bits("product", out[r], fused[r], out.width);
    test.gaps_untouched(out);
  }
}

}  // namespace
}  // namespace prefold::tests
