// Tests of a text encoder's kernels: its attention, norms and activations.
#include <algorithm>
#include <numeric>

#include "tests/harness.h"

namespace prefold::tests {
namespace {

struct Texts {
  std::vector<int32_t> lengths;
  int heads, kv_heads, head_size, radius;
  bool biased;
};

// One head's result for the token at `query` in a text of these rows.
std::vector<double> attended(const TextAttention& attention, Rows<const float> text, int query, int head) {
  const int size = attention.head_size, kv_head = head / (attention.heads / attention.kv_heads);
  const int keys = (attention.heads + kv_head) * size, values = keys + attention.kv_heads * size;
  std::vector<double> result(size);
  double total = 0;
  for (int key = 0; key < text.count; ++key) {
    if (std::abs(key - query) > attention.radius) continue;
    double score = 0;
    for (int d = 0; d < size; ++d) score += double{text[query][head * size + d]} * text[key][keys + d];
    score *= attention.scale;
    if (attention.bias.data) score += attention.bias[head][attention.bias.width / 2 + key - query];
    const double weight = std::exp(score);
    total += weight;
    for (int d = 0; d < size; ++d) result[d] += weight * text[key][values + d];
  }
  for (double& value : result) value /= total;
  return result;
}

PREFOLD_TEST(text_attention_matches_a_reference_and_each_text_alone) {
  const Texts cases[] = {{{1, 2, 7, 16, 17, 25, 65, 131}, 2, 2, 32, 130, false},
                         {{5, 70, 33}, 4, 2, 5, 69, true},
                         {{3, 90, 1}, 3, 1, 88, 6, true},
                         {{4, 9}, 1, 1, 16, 0, false},
                         {{2, 530}, 1, 1, 3, 529, true},
                         {{1100, 3}, 1, 1, 4, 37, false}};
  ThreadPool five(5);
  for (const auto& [lengths, heads, kv_heads, size, radius, biased] : cases) {
    test.describe("heads", heads, "size", size, "radius", radius);
    const int tokens = std::accumulate(lengths.begin(), lengths.end(), 0);
    const Table qkv(tokens, (heads + 2 * kv_heads) * size, test.random),
        bias(heads, 2 * radius + 1, test.random);
    TextAttention attention{qkv.in(), lengths, heads, kv_heads, size, 0.3f, radius};
    if (biased) attention.bias = bias.in();
    Table out(tokens, heads * size);
    test.kernels.attend_texts(test.pool, attention, out.out());
    test.gaps_untouched(out);

    for (int start = 0; const int32_t& length : lengths) {
      Table alone(length, out.width);
      attention.qkv = qkv.in(start, length);
      attention.lengths = {&length, 1};
      attention.radius = std::min(radius, length - 1);
      test.kernels.attend_texts(five, attention, alone.out());
      for (int query = 0; query < length; ++query) {
        test.same_bits("alone", alone[query], out[start + query], out.width);
        for (int head = 0; head < heads; ++head) {
          const auto expected = attended(attention, attention.qkv, query, head);
          for (int d = 0; d < size; ++d)
            test.near("result", alone[query][head * size + d], expected[d], 2e-5);
        }
      }
      start += length;
    }
  }
}

PREFOLD_TEST(a_text_that_is_not_finite_spoils_no_other) {
  const std::vector<int32_t> lengths = {40, 3, 20};
  Table qkv(63, 3 * 6, test.random), out(63, 6);
  for (int row = 0; row < 40; ++row) std::fill_n(qkv[row], qkv.width, kNaN);
  ThreadPool one(1);
  test.kernels.attend_texts(one, {qkv.in(), lengths, 1, 1, 6, 1, 39}, out.out());
  for (int row = 0; row < out.count; ++row) test.equal("finite", std::isfinite(out[row][5]), row >= 40);
}

PREFOLD_TEST(norms_match_a_reference) {
  for (const int width : {1, 7, 64, 100}) {
    for (const bool centred : {false, true}) {
      for (const bool accumulate : {false, true}) {
        test.describe("width", width, "centred", centred, "accumulate", accumulate);
        Table x(19, width), out(19, width, test.random);
        x.fill([&](int row, int) { return row + test.random.bell(); });
        const Table parameters(2, width, test.random), before = out;
        const float *weight = parameters[0], *bias = centred ? parameters[1] : nullptr;
        test.kernels.normalise(test.pool, x.in(), {weight, 0.1f}, bias, out.out(), accumulate);
        test.gaps_untouched(out);
        for (int row = 0; row < x.count; ++row) {
          const double mean = centred ? std::accumulate(x[row], x[row] + width, 0.) / width : 0;
          double squares = 0;
          for (int i = 0; i < width; ++i) squares += (x[row][i] - mean) * (x[row][i] - mean);
          for (int i = 0; i < width; ++i) {
            const double scaled = (x[row][i] - mean) / std::sqrt(squares / width + 0.1) * weight[i];
            const double added = (centred ? bias[i] : 0.) + (accumulate ? before[row][i] : 0.);
            test.near("result", out[row][i], scaled + added, 2e-5);
          }
        }
      }
    }
  }
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::gelu:
      return x * std::erfc(-x / std::sqrt(2.)) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))) / 2;
    case Activation::relu:
      return std::max(x, 0.);
    case Activation::silu:
      break;
  }
  return x / (1 + std::exp(-x));
}

PREFOLD_TEST(activations_match_a_reference) {
  constexpr int kWidth = 155;
  for (const auto activation :
       {Activation::gelu, Activation::gelu_tanh, Activation::relu, Activation::silu}) {
    for (const bool gated : {false, true}) {
      test.describe("activation", static_cast<int>(activation), "gated", gated);
      Table x(40, gated ? 2 * kWidth : kWidth);
      x.fill([&](int row, int column) {
        return test.random.between(-1, 1) * (column >= kWidth ? 1 : row ? 8 : 1e6);
      });
      x[1][0] = x[1][kWidth - 1] = kNaN;
      const Table before = x;
      test.kernels.activate(test.pool, x.out(), activation, gated);
      test.gaps_untouched(x);
      for (int row = 0; row < x.count; ++row) {
        for (int i = 0; i < kWidth; ++i) {
          const double expected =
              activated(activation, before[row][i]) * (gated ? before[row][kWidth + i] : 1);
          std::isnan(before[row][i])
              ? test.holds("NaN stays", std::isnan(x[row][i]))
              : test.near("result", x[row][i], expected, 3e-7 + 6 * kRoundoff * std::abs(expected));
        }
      }
    }
  }
}

}  // namespace
}  // namespace prefold::tests
