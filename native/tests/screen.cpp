// Tests that a screen never changes an argmax, and that it does rule columns out.
#include "tests/matrices.h"

namespace prefold::tests {
namespace {

constexpr int kColumns = 2100;  // enough for several panels to be computed singly, at any width of vector

// Returns how many rows the screen settled.
int check_screen(Test& test, const PackedMatrix& matrix, const Table& x, Norm norm = {}) {
  const auto expected = matrix.argmax(test.pool, x.in(), norm);
  const auto [columns, settled] = matrix.screened_argmax(test.pool, x.in(), norm);
  for (int r = 0; r < x.count; ++r) test.equal("column", columns[r], expected[r]);
  return settled;
}

PREFOLD_TEST(screen_settles_flat_logits_in_every_float_format) {
  for (const Format format : {Format::float32, Format::float16, Format::bfloat16}) {
    for (const auto& [rows, inputs, outputs] : {std::array{1, 1, 1}, {23, 130, kColumns}, {263, 7, 300}}) {
      test.describe(name_of(format), rows, inputs, outputs);
      const Table x(rows, inputs, test.random), scales(1, inputs, test.random), bias(1, outputs, test.random);
      const PackedMatrix matrix(test, exact_weights(test.random, format, outputs, inputs), format, bias[0]);
      test.holds("most rows are settled", check_screen(test, matrix, x, {scales[0], 1e-6f}) > rows / 2);
    }
  }
}

// Each row has three columns that are equal or differ only in float rounding. Their products are as large as
// the lengths allow, which also tries the sums of 16 bits.
PREFOLD_TEST(screen_keeps_ties_and_near_ties) {
  for (const float noise : {0.f, 1e-7f, 1e-3f}) {
    test.describe(noise);
    Table x(24, 128, test.random), weights(kColumns, x.width, test.random);
    x.fill([&](int r, int c) { return r % 2 ? x[r][c] : r % 4 ? test.random.sign() : r == 0; });
    const auto places = test.random.permutation(kColumns);
    for (int i = 0; i < 3 * x.count; ++i) {
      for (int c = 0; c < x.width; ++c)
        weights[places[i]][c] = x[i / 3][c] * (1 + noise * test.random.bell());
    }
    test.holds("most rows are settled",
               check_screen(test, PackedMatrix(test, weights, Format::float32), x) > 12);
  }
}

// The winner's lead lies wholly in what rounding takes away, of its weights or of the inputs, and the other
// side is parallel to that. So its rounded product is nearly the whole bound too low.
PREFOLD_TEST(screen_keeps_a_winner_that_rounding_hides) {
  for (const bool in_weights : {true, false}) {
    test.describe("in weights", in_weights);
    const auto hidden = [&](int c) { return c == 0 ? 1 : 0.49 / (in_weights ? 63 : 127); };
    const auto parallel = [](int c) { return c > 0; };
    Table x(1, kGroup), weights(kColumns, kGroup);
    x.fill([&](int, int c) { return in_weights ? parallel(c) : hidden(c); });
    weights.fill([&](int r, int c) { return r != 1000 ? 0 : in_weights ? hidden(c) : parallel(c); });
    // The rival has the higher ceiling, so it is computed first.
    std::vector<float> bias(kColumns, -10);
    bias[1000] = 0;
    bias[0] = 0.97f * 63 * hidden(1);
    bias[1] = -1000;
    weights[1][0] = in_weights ? 100 : 0;
    for (int c = 1; c < kGroup; ++c) weights[1][c] = c % 2 ? 0.7f : -0.7f;
    const PackedMatrix matrix(test, weights, Format::float32, bias.data());
    test.equal("winner", matrix.argmax(test.pool, x.in())[0], 1000);
    test.equal("settled", check_screen(test, matrix, x), 1);
  }
}

// Bytes hold all these numbers exactly. But near 2^25 the float product rounds each 3 that it adds up to 4.
PREFOLD_TEST(screen_keeps_a_winner_that_float_rounding_makes) {
  Table x(1, kGroup), weights(kColumns, kGroup);
  x.fill([](int, int c) { return c == 0 ? 127 : c == 1 ? 0 : 3; });
  weights.fill([](int r, int c) { return r != 1000 || c == 0 ? 0 : c == 1 ? 63 : 1; });
  std::vector<float> bias(kColumns);
  bias[0] = 0x1p25f + 220;
  bias[1000] = 0x1p25f;
  const PackedMatrix matrix(test, weights, Format::float32, bias.data());
  test.equal("winner", matrix.argmax(test.pool, x.in())[0], 1000);
  test.equal("settled", check_screen(test, matrix, x), 1);
}

PREFOLD_TEST(screen_holds_across_the_range_of_floats) {
  constexpr float kSizes[] = {0, 0x1p-140f, 0x1p-75f, 0x1p-55f, 0x1p-30f, 1, 0x1p45f, 0x1p63f, 0x1p125f};
  Table x(std::size(kSizes), 65, test.random);
  x.fill([&](int r, int c) { return x[r][c] * kSizes[r]; });
  for (const float size : kSizes) {
    test.describe(size);
    check_screen(test, PackedMatrix(test, Table(600, x.width, test.random, size), Format::float32), x);
  }
}

PREFOLD_TEST(screen_hides_nothing_that_is_not_finite) {
  for (const float poison : {kNaN, kInfinity, -kInfinity}) {
    for (const std::string_view place : {"input", "weight", "bias"}) {
      test.describe(poison, "in", place);
      Table x(3, 7, test.random), weights(kColumns, 7, test.random), bias(1, kColumns, test.random);
      bias[0][1] = 1000;
      (place == "input" ? x[1][4] : place == "weight" ? weights[777][4] : bias[0][777]) = poison;
      const PackedMatrix matrix(test, weights, Format::float32, bias[0]);
      check_screen(test, matrix, x);
      test.equal("column", matrix.screened_argmax(test.pool, x.in()).first[1], kNoToken);
    }
  }
}

}  // namespace
}  // namespace prefold::tests
