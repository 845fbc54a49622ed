// Tests that an extension gives the bits of its ordinary kernels.
#include "tests/matrices.h"

namespace prefold::tests {
namespace {

constexpr Format kExtendedFormats[] = {Format::int16, Format::int8, Format::int4};

// Multiplies the first rows of x, for each height.
void compare(Test& test, Format format, const Table& x, const Table& weights, bool fused,
             const std::vector<int>& heights) {
  Test ordinary(*ordinary_of(test.kernels), test.pool);
  const Table bias(1, weights.count, test.random), scales(1, x.width, test.random);
  const Norm norm = fused ? Norm{scales[0], 1e-6f} : Norm{};
  const PackedMatrix matrix(test, weights, format, fused ? bias[0] : nullptr, fused);
  const PackedMatrix reference(ordinary, weights, format, fused ? bias[0] : nullptr, fused);
  const Table expected = reference.linear(test.pool, x.in(), norm);
  ThreadPool one(1);
  for (const int rows : heights) {
    test.describe(name_of(format), rows, x.width, weights.count, "fused", fused);
    const Table out = matrix.linear(rows % 4 ? one : test.pool, x.in(0, rows), norm);
    for (int r = 0; r < rows; ++r) {
      if (std::isfinite(expected[r][0])) {
        test.same_bits("product", out[r], expected[r], out.width);
      } else {
        test.holds("bad input shows", !std::isfinite(out[r][0]));
      }
    }
    test.gaps_untouched(out);
  }
  if (!fused) test.holds("argmax", matrix.argmax(one, x.in()) == reference.argmax(one, x.in()));
}

// With four panels and one thread a band is all the rows, so each height is a lone tile and then a last one.
PREFOLD_TEST(extension_matches_at_every_height) {
  std::vector<int> heights;
  for (int rows = 1; rows <= 35; ++rows) heights.push_back(rows);
  Table x(35, 130, test.random);
  x[3][70] = kNaN;
  x[8][0] = kInfinity;
  for (const Format format : kExtendedFormats)
    compare(test, format, x, Table(200, 130, test.random), false, heights);
}

PREFOLD_TEST(extension_matches_across_stretches_and_bands) {
  for (const Format format : kExtendedFormats) {
    for (const auto& [rows, inputs, outputs] : {std::array{9, 1, 2}, {21, 2900, 200}, {530, 65, 200}}) {
      const Table x(rows, inputs, test.random), weights(outputs, inputs, test.random);
      compare(test, format, x, weights, true, {1, 9, rows});
    }
  }
}

PREFOLD_TEST(extension_matches_at_the_largest_sums) {
  const auto pattern = [](int row, int i) {
    const float patterns[] = {1, -1, i % 2 ? 1.f : -1.f, i / kGroup % 2 ? 1.f : -1.f, 0};
    return patterns[row % 5];
  };
  Table x(20, 256), weights(20, 256);
  x.fill(pattern);
  weights.fill(pattern);
  for (const Format format : kExtendedFormats) compare(test, format, x, weights, false, {5, 20});
}

}  // namespace
}  // namespace prefold::tests
