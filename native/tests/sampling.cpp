// Tests of the sampling kernel.
#include <algorithm>
#include <numeric>

#include "tests/harness.h"

namespace prefold::tests {
namespace {

constexpr int32_t kUnwritten = -2;

struct Sampled {
  std::vector<int32_t> tokens, top_tokens;
  std::vector<float> logprobs;
  Table top_logprobs;

  Sampled(const Test& test, ThreadPool& pool, Rows<const float> logits, const Draw* draws, int top)
      : tokens(logits.count, kUnwritten),
        top_tokens(logits.count * top, kUnwritten),
        logprobs(logits.count),
        top_logprobs(logits.count, top) {
    top_logprobs.fill([](int, int) { return 0; });
    const Rows<int32_t> rows{top_tokens.data(), logits.count, top, top};
    test.kernels.sample(pool, logits, draws, {tokens.data(), logprobs.data(), rows, top_logprobs.out()});
  }
};

std::vector<int> likeliest_first(const std::vector<double>& scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  return order;
}

void normalise(std::vector<double>& weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
}

// The steps of transformers' logits processors, each on what the one before left.
std::vector<double> probabilities(const float* logits, int count, const Draw& draw) {
  std::vector<double> scores(logits, logits + count), chances(count);
  for (int token = 0; token < count; ++token) {
    if (std::find(draw.seen.begin(), draw.seen.end(), token) == draw.seen.end()) continue;
    scores[token] *= scores[token] < 0 ? draw.repetition_penalty : 1.0 / draw.repetition_penalty;
  }
  const auto order = likeliest_first(scores);
  chances[order[0]] = 1;
  if (draw.temperature == 0) return chances;
  for (int rank = 0; rank < (draw.top_k ? std::min(draw.top_k, count) : count); ++rank) {
    chances[order[rank]] = std::exp((scores[order[rank]] - scores[order[0]]) / draw.temperature);
  }
  normalise(chances);
  double tail = 0;
  for (int rank = count - 1; rank > 0; --rank) {
    double& chance = chances[order[rank]];
    tail += chance;
    if (tail <= 1.0 - draw.top_p || chance < draw.min_p * chances[order[0]]) chance = 0;
  }
  normalise(chances);
  return chances;
}

// Each token owns one interval of the uniform number, so an even sweep counts its chance to within one step.
void check_sweep(Test& test, const Table& logits, Draw draw, int steps) {
  test.describe("vocabulary", logits.width, "temperature", draw.temperature, "top-k", draw.top_k, "top-p",
                draw.top_p, "min-p", draw.min_p, "penalty", draw.repetition_penalty);
  std::vector<Draw> draws(steps + 2, draw);
  for (int i = 0; i < steps; ++i) draws[i].uniform = (i + 0.5) / steps;
  draws[steps].uniform = 0;
  draws[steps + 1].uniform = std::nextafter(1.0, 0.0);
  const Sampled out(test, test.pool, {logits[0], steps + 2, logits.width, 0}, draws.data(), 0);
  const auto expected = probabilities(logits[0], logits.width, draw);
  std::vector<int> counts(logits.width);
  for (int i = 0; i < steps + 2; ++i) {
    test.holds("token is allowed", expected.at(out.tokens[i]) > 0);
    counts[out.tokens[i]] += i < steps;
  }
  // Summed, so that a bias shows even when every token is rarer than one step.
  const bool sorted = draw.top_p < 1 || (draw.top_k > 0 && draw.top_k < logits.width);
  const auto order = likeliest_first(sorted ? expected : std::vector<double>(logits.width));
  double surplus = 0;
  for (const int token : order) {
    surplus += counts[token] - expected[token] * steps;
    test.near("draws so far", surplus, 0, 0.501);
  }
}

PREFOLD_TEST(sample_draws_from_the_reference_distribution) {
  for (const int count : {1, 7, 65, 577}) {
    const Table logits(1, count, test.random, 2);
    const auto order = likeliest_first({logits[0], logits[0] + count});
    // A token seen twice is penalised once.
    const std::vector<int32_t> seen = {order[0], order[count / 7], order[0], order[count * 3 / 4],
                                       order[count - 1]};
    for (const Draw& draw : std::vector<Draw>{{0, 0, 1, 0, 1, 0, {}},
                                              {0, 0, 1, 0, 3, 0, seen},
                                              {1, 0, 1, 0, 1, 0, seen},
                                              {1e-30f, 0, 1, 0, 1, 0, {}},
                                              {0.6f, 1000, 1, 0, 1, 0, {}},
                                              {1, 1, 1, 0, 1, 0, {}},
                                              {2, 5, 1, 0, 1, 0, {}},
                                              {1, 0, 0, 0, 1, 0, {}},
                                              {1.3f, 0, 0.8f, 0, 1, 0, {}},
                                              {3, 6, 0.6f, 0, 1, 0, {}},
                                              {1.5f, 0, 1, 0.2f, 1, 0, {}},
                                              {1, 0, 1, 1, 1, 0, {}},
                                              {4, 0, 1, 0, 1.8f, 0, seen},
                                              {4, 0, 1, 0, 0.5f, 0, seen},
                                              {0.8f, 40, 0.95f, 0.05f, 1.3f, 0, seen}}) {
      check_sweep(test, logits, draw, count < 100 ? 1000 : 200);
    }
  }
  const Table large(1, 50'021, test.random, 2);
  check_sweep(test, large, {1, 0, 1, 0, 1, 0, {}}, 8);
  check_sweep(test, large, {0.5f, 0, 0.9f, 0, 1, 0, {}}, 8);
}

PREFOLD_TEST(sample_breaks_ties_towards_the_first_token) {
  Table logits(1, 11);
  logits.fill([](int, int token) { return token < 3 ? -1000 : 2; });
  check_sweep(test, logits, {0, 0, 1, 0, 1, 0, {}}, 10);
  check_sweep(test, logits, {1, 3, 1, 0, 1, 0, {}}, 100);
  // Four of the eight reach top-p exactly, so a fifth is not needed.
  check_sweep(test, logits, {1, 0, 0.5f, 0, 1, 0, {}}, 100);
}

PREFOLD_TEST(sample_reports_logprobs_of_the_unadjusted_logits) {
  for (const int count : {1, 7, 577, 151'937}) {
    test.describe("vocabulary", count);
    const int top = std::min(count, 20);
    Table logits(2, count, test.random, 3);
    for (int token = 0; token < count; ++token)
      logits[1][token] = std::round(logits[1][token]) + 500;  // ties
    const std::vector<int32_t> seen = {0, count / 2};
    const Draw draws[] = {{0.7f, 5, 0.9f, 0, 1.5f, 0.6, seen}, {0, 0, 1, 0, 1, 0, {}}};
    const Sampled out(test, test.pool, logits.in(), draws, top);
    for (int row = 0; row < logits.count; ++row) {
      const std::vector<double> scores(logits[row], logits[row] + count);
      const auto order = likeliest_first(scores);
      double total = 0;
      for (const double score : scores) total += std::exp(score - scores[order[0]]);
      const auto logprob = [&](int token) { return scores.at(token) - scores[order[0]] - std::log(total); };
      test.near("logprob", out.logprobs[row], logprob(out.tokens[row]), 3e-6);
      for (int rank = 0; rank < top; ++rank) {
        test.equal("top token", out.top_tokens[row * top + rank], order[rank]);
        test.near("top logprob", out.top_logprobs[row][rank], logprob(order[rank]), 3e-6);
      }
    }
    test.gaps_untouched(out.top_logprobs);
  }
}

PREFOLD_TEST(sample_takes_the_likeliest_token_that_a_mask_allows) {
  for (const int count : {1, 7, 33, 90}) {
    const Table logits(1, count, test.random);
    std::vector<char> mask((count + 31) / 32 * 4);
    const Draw draw{0, 0, 1, 0, 1, 0, {}, {mask.data(), mask.size()}};
    const auto order = likeliest_first({logits[0], logits[0] + count});
    for (auto token = order.rbegin(); token != order.rend(); ++token) {
      test.describe("vocabulary", count, "token", *token);
      mask[*token / 8] |= static_cast<char>(1 << *token % 8);
      test.equal("token", Sampled(test, test.pool, logits.in(), &draw, 1).tokens[0], *token);
    }
  }
}

PREFOLD_TEST(sample_marks_rows_that_are_not_finite) {
  for (const float poison : {kNaN, kInfinity, -kInfinity}) {
    for (const float temperature : {0.f, 1.f}) {
      test.describe(poison, "temperature", temperature);
      Table logits(36, 35, test.random);
      for (int row = 0; row < logits.width; ++row) logits[row][row] = poison;
      const std::vector<Draw> draws(logits.count, {temperature, 0, 1, 0, 1, 0.5, {}});
      const Sampled out(test, test.pool, logits.in(), draws.data(), 2);
      for (int row = 0; row < logits.count; ++row) {
        const bool spoiled = row < logits.width;
        test.equal("no token", out.tokens[row] == kNoToken, spoiled);
        test.equal("no top token", out.top_tokens[2 * row + 1] == kNoToken, spoiled);
        test.equal("no logprob", std::isnan(out.logprobs[row]), spoiled);
        test.equal("no top logprob", std::isnan(out.top_logprobs[row][1]), spoiled);
      }
    }
  }
}

PREFOLD_TEST(sample_bits_ignore_batch_and_threads) {
  ThreadPool one(1), five(5);
  const Table logits(24, 1500, test.random, 2);
  const auto seen = test.random.permutation(300);
  std::vector<Draw> draws;
  for (int row = 0; row < logits.count; ++row) {
    draws.push_back(
        {row % 4 * 0.5f, row % 3 * 20, row % 5 ? 0.9f : 1, 0.01f, row % 2 ? 1.2f : 1, row / 24.0, seen});
  }
  const Sampled all(test, five, logits.in(), draws.data(), 3);
  for (int row = 0; row < logits.count; ++row) {
    const Sampled alone(test, one, logits.in(row, 1), &draws[row], 3);
    test.equal("token", alone.tokens[0], all.tokens[row]);
    test.same_bits("logprob", &alone.logprobs[0], &all.logprobs[row], 1);
    test.same_bits("top logprobs", alone.top_logprobs[0], all.top_logprobs[row], 3);
  }
}

}  // namespace
}  // namespace prefold::tests
