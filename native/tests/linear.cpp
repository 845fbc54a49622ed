// Tests of the matrix product kernels, in every weight format.
#include "tests/matrices.h"

namespace prefold::tests {
namespace {

struct Shape {
  int rows, inputs, outputs;
};

enum Fused { kNorm = 1, kBias = 2, kGate = 4, kAdd = 8, kEverything = 15 };

struct Estimate {
  double value, bound;
};

Estimate dot(const std::vector<double>& x, const float* weights, double bias) {
  double sum = bias, size = std::abs(bias);
  for (size_t i = 0; i < x.size(); ++i) {
    sum += x[i] * weights[i];
    size += std::abs(x[i] * weights[i]);
  }
  return {sum, 12 * kRoundoff * size};
}

// The slope of silu is at most 1.1.
Estimate gated(Estimate gate, Estimate x) {
  const double silu = gate.value / (1 + std::exp(-gate.value)), product = silu * x.value;
  return {product, 1.1 * gate.bound * (std::abs(x.value) + x.bound) + std::abs(silu) * x.bound +
                       8 * kRoundoff * std::abs(product)};
}

void check_product(Test& test, Format format, Shape shape, int fused) {
  test.describe(name_of(format), shape.rows, shape.inputs, shape.outputs, "fused", fused);
  const Table weights =
      exact_weights(test.random, format, shape.outputs * (fused & kGate ? 2 : 1), shape.inputs);
  const Table bias(1, weights.count, test.random), before(shape.rows, shape.outputs, test.random);
  Table x = exact_inputs(test.random, format, shape.rows, shape.inputs), scales(1, shape.inputs);
  scales.fill([&](int, int) { return test.random.between(0.5f, 2); });
  const Norm norm = fused & kNorm ? Norm{scales[0], 0.01f} : Norm{};
  if (norm.weight)
    x.fill([&](int r, int c) { return x[r][c] / scales[0][c]; });  // on the grid after the norm

  const PackedMatrix matrix(test, weights, format, fused & kBias ? bias[0] : nullptr, fused & kGate);
  const Table out = matrix.linear(test.pool, x.in(), norm, fused & kAdd ? &before : nullptr);
  for (int r = 0; r < shape.rows; ++r) {
    const auto row = normed(x[r], shape.inputs, norm);
    const auto column = [&](int c) { return dot(row, weights[c], fused & kBias ? bias[0][c] : 0); };
    for (int c = 0; c < shape.outputs; ++c) {
      Estimate expected = fused & kGate ? gated(column(c), column(shape.outputs + c)) : column(c);
      if (fused & kAdd) expected.value += before[r][c];
      test.near("product", out[r][c], expected.value, expected.bound + kRoundoff * std::abs(expected.value));
    }
  }
  test.gaps_untouched(out);
}

PREFOLD_TEST(linear_matches_reference) {
  constexpr Shape kShapes[] = {{1, 1, 1},    {1, 577, 65},  {7, 65, 577},  {65, 7, 65},
                               {577, 65, 7}, {577, 1, 300}, {24, 128, 64}, {14, 5000, 3}};
  for (const Format format : kFormats) {
    if (is_short(format)) continue;
    for (const Shape shape : kShapes) {
      check_product(test, format, shape, 0);
      if (shape.inputs > 1 || shape.rows == 1) check_product(test, format, shape, kEverything);
    }
    // Also every height of a tile.
    for (int fused = 0; fused <= kEverything; ++fused)
      check_product(test, format, {fused + 1, 65, 35}, fused);
  }
}

PREFOLD_TEST(linear_rounds_as_finely_as_the_format_allows) {
  for (const Shape shape : {Shape{16, 577, 65}, {5, 2500, 130}, {13, 1100, 67}}) {
    const Table x(shape.rows, shape.inputs, test.random), weights(shape.outputs, shape.inputs, test.random);
    for (const auto& [format, limit] : {std::pair{Format::int16, 0.00021},
                                        {Format::int8, 0.0083},
                                        {Format::int4, 0.083},
                                        {Format::int8_short, 0.016},
                                        {Format::int4_short, 0.085}}) {
      test.describe(name_of(format), shape.rows, shape.inputs, shape.outputs);
      const Table out = PackedMatrix(test, weights, format).linear(test.pool, x.in());
      double error = 0, size = 0;
      for (int r = 0; r < out.count; ++r) {
        for (int c = 0; c < out.width; ++c) {
          const double expected = dot(normed(x[r], x.width, {}), weights[c], 0).value;
          error += std::pow(out[r][c] - expected, 2);
          size += expected * expected;
        }
      }
      test.near("relative error", std::sqrt(error / size), 0, limit);
    }
  }
}

PREFOLD_TEST(linear_rounds_narrow_checkpoints_like_wide_ones) {
  const Table x(3, 130, test.random);
  for (const Format source : {Format::float16, Format::bfloat16}) {
    const Table weights = exact_weights(test.random, source, 35, x.width);
    for (const Format format : {Format::int16, Format::int8, Format::int4}) {
      test.describe(name_of(source), "to", name_of(format));
      const Table wide = PackedMatrix(test, weights, format).linear(test.pool, x.in());
      const Table narrow =
          PackedMatrix(test, weights, source, format, nullptr, false).linear(test.pool, x.in());
      for (int r = 0; r < x.count; ++r) test.same_bits("product", narrow[r], wide[r], wide.width);
    }
  }
}

// Every number is its group's peak, so byte pairs and 32-bit sums are as large as they can be.
PREFOLD_TEST(linear_survives_the_largest_integer_sums) {
  const auto pattern = [](int row, int i) {
    const float patterns[] = {1, -1, i % 2 ? 1.f : -1.f, i / kGroup % 2 ? 1.f : -1.f, 0};
    return patterns[row];
  };
  for (const Format format : kFormats) {
    if (is_short(format)) continue;
    for (const float size : {0x1p-60f, 1.f, 0x1p60f}) {
      test.describe(name_of(format), size);
      Table x(5, 4096), weights(5, 4096);
      x.fill([&](int r, int i) { return size * pattern(r, i); });
      // Four bits hold only one sign of the peak exactly.
      weights.fill([&](int r, int i) { return pattern(format == Format::int4 && r == 2 ? 0 : r, i); });
      const Table out = PackedMatrix(test, weights, format).linear(test.pool, x.in());
      for (int r = 0; r < x.count; ++r) {
        for (int c = 0; c < weights.count; ++c) {
          const Estimate expected = dot(normed(x[r], x.width, {}), weights[c], 0);
          test.near("product", out[r][c], expected.value, 3 * expected.bound);
        }
      }
    }
  }
}

// Each row of inputs meets itself and its negative as weights, which is where Cauchy-Schwarz is tight. The
// rows are spikes, which rotate to values of one size, and sums of Hadamard's rows, which rotate to spikes.
PREFOLD_TEST(short_sums_never_overflow) {
  const Table noise(320, kGroup, test.random);
  Table patterns(noise.count, 5 * kGroup);  // four bits sum four groups at once
  const auto hadamard = [](int row, int i) {
    return std::popcount(static_cast<unsigned>(row % kGroup & i)) % 2 ? -1 : 1;
  };
  patterns.fill([&](int r, int input) -> double {
    const int i = input % kGroup;
    const double choices[] = {1. * (i == r % kGroup), 1. * hadamard(r, i),
                              1. * hadamard(r, i) + hadamard(r ^ 8, i),
                              1. * (i == r % kGroup) + (i == (r ^ 16) % kGroup), noise[r][i]};
    return choices[r / kGroup];
  });
  for (const auto& [format, limit] : {std::pair{Format::int8_short, 0.03}, {Format::int4_short, 0.06}}) {
    const PackedMatrix matrix(test, patterns, format);
    for (const float size : {0x1p-40f, 1.f, -1.f, 0x1p40f, 0.f}) {
      test.describe(name_of(format), size);
      Table x = patterns;
      x.fill([&](int r, int i) { return size * x[r][i]; });
      const Table out = matrix.linear(test.pool, x.in());
      for (int r = 0; r < x.count; ++r) {
        const double expected = dot(normed(x[r], x.width, {}), patterns[r], 0).value;
        test.near("product", out[r][r], expected, limit * std::abs(expected));
      }
    }
  }
}

PREFOLD_TEST(linear_gates_across_the_range_of_exp) {
  Table x(2001, 1), weights(2, 1);
  x.fill([](int r, int) { return (r - 1000) * 0.125; });
  weights.fill([](int, int) { return 1; });
  const Table out = PackedMatrix(test, weights, Format::float32, nullptr, true).linear(test.pool, x.in());
  for (int r = 0; r < x.count; ++r) {
    // Changing the base to 2 rounds the gate once.
    const Estimate expected = gated({x[r][0], 0}, {x[r][0], 0});
    const double rebasing = std::abs(expected.value * std::min(x[r][0], 0.f)) * 0x1p-23;
    test.near("silu(x) * x", out[r][0], expected.value, expected.bound + rebasing + 1e-33);
  }
}

PREFOLD_TEST(linear_does_not_round_away_what_is_not_finite) {
  for (const Format format : kFormats) {
    for (const float poison : {kNaN, kInfinity, -kInfinity}) {
      test.describe(name_of(format), poison);
      // A NaN in each lane in turn, which could hide the spike beside it from the search for the peak.
      Table x(kGroup * 4, kGroup, test.random), weights = exact_weights(test.random, format, 3, kGroup);
      for (int r = 0; r < x.count; ++r) {
        x[r][(r + (1 << r / kGroup)) % kGroup] = 1e20f;
        x[r][r % kGroup] = poison;
      }
      const PackedMatrix matrix(test, weights, format);
      const Table out = matrix.linear(test.pool, x.in());
      for (int r = 0; r < x.count; ++r) test.holds("bad input shows", !std::isfinite(out[r][r % 3]));
      for (const int32_t token : matrix.argmax(test.pool, x.in())) test.equal("argmax", token, kNoToken);

      if (!is_integer(format)) continue;
      weights[1][17] = poison;
      const Table spoiled =
          PackedMatrix(test, weights, format).linear(test.pool, Table(1, kGroup, test.random).in());
      for (int c = 0; c < 3; ++c) test.equal("bad weight shows", std::isfinite(spoiled[0][c]), c != 1);
    }
  }
}

PREFOLD_TEST(linear_bits_ignore_batch_and_threads) {
  ThreadPool one(1), five(5);
  for (const Format format : kFormats) {
    for (const bool gate : {false, true}) {
      test.describe(name_of(format), "gated", gate);
      const Table scales(1, 333, test.random), bias(1, 34, test.random);
      const Norm norm{scales[0], 1e-6f};
      const PackedMatrix matrix(test, exact_weights(test.random, format, 34, 333), format, bias[0], gate);
      Table x(77, 333, test.random);
      x[30][5] = kNaN;
      const Table all = matrix.linear(five, x.in(), norm);
      for (int first = 0, count = 1; first < x.count; first += count++) {
        const auto rows = x.in(first, std::min(count, x.count - first));
        const Table part = matrix.linear(count % 2 ? one : test.pool, rows, norm);
        for (int r = 0; r < part.count; ++r) {
          if (first + r == 30) continue;
          test.same_bits("product", part[r], all[first + r], all.width);
          test.holds("finite", std::isfinite(part[r][0]));
        }
      }
    }
  }
}

// Repeated columns make every largest value a tie; the bias keeps it below the zeros that pad a panel.
PREFOLD_TEST(argmax_is_the_first_largest_column_of_linear) {
  ThreadPool one(1), five(5);
  for (const Format format : kFormats) {
    for (const Shape shape : {Shape{1, 1, 1}, {65, 65, 7}, {7, 65, 577}, {300, 7, 65}}) {
      test.describe(name_of(format), shape.rows, shape.inputs, shape.outputs);
      const Table x(shape.rows, shape.inputs, test.random), scales(1, shape.inputs, test.random);
      const Norm norm{scales[0], 1e-6f};
      Table weights = exact_weights(test.random, format, shape.outputs, shape.inputs);
      weights.fill([&](int r, int c) { return weights[r % (shape.outputs / 3 + 1)][c]; });
      const std::vector<float> bias(shape.outputs, -100);
      const PackedMatrix matrix(test, weights, format, bias.data());
      const Table out = matrix.linear(test.pool, x.in(), norm);
      for (ThreadPool* pool : {&one, &five}) {
        const auto tokens = matrix.argmax(*pool, x.in(), norm);
        for (int r = 0; r < x.count; ++r) {
          test.equal("column", tokens[r], std::max_element(out[r], out[r] + out.width) - out[r]);
        }
      }
    }
  }
}

PREFOLD_TEST(argmax_notices_one_column_that_is_not_finite) {
  const Table x(3, 7, test.random), weights(577, 7, test.random);
  for (const float poison : {kNaN, kInfinity, -kInfinity}) {
    for (const int column : {0, 13, 300, 576}) {
      test.describe(poison, "at", column);
      std::vector<float> bias(weights.count);
      bias[1] = 1000;
      bias[column] = poison;
      const PackedMatrix matrix(test, weights, Format::float32, bias.data());
      for (const int32_t token : matrix.argmax(test.pool, x.in())) test.equal("column", token, kNoToken);
    }
  }
}

}  // namespace
}  // namespace prefold::tests
