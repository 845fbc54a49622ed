// Tests of the recurrent kernels. A state's layout is the kernel's own, so only results are compared.
#include <algorithm>

#include "tests/harness.h"

namespace prefold::tests {
namespace {

constexpr int kSlots = 3, kTokens = 26;

// In place, forked, kept nowhere, reusing a slot that was read, and shorter than a convolution's history.
const std::vector<Span> kSpans = {{0, 5, kNoState, 0},   {5, 6, 0, 1},   {6, 8, 1, 1},
                                  {8, 12, 0, kNoState},  {12, 13, 1, 0}, {13, 17, kNoState, kNoState},
                                  {17, 18, kNoState, 2}, {18, 22, 0, 0}, {22, 24, 2, 1},
                                  {24, 26, 1, 2}};

// The same sequences, with a span for each token. Slot kSlots carries the state within a span.
std::vector<Span> token_by_token() {
  std::vector<Span> spans;
  for (const Span& span : kSpans) {
    for (int t = span.first; t < span.end; ++t)
      spans.push_back(
          {t, t + 1, t == span.first ? span.source : kSlots, t + 1 == span.end ? span.target : kSlots});
  }
  return spans;
}

// Calls advance(token, state) for every token, with the state that its span gives it.
template <class Advance>
void follow_spans(int state_size, const Advance& advance) {
  std::vector<std::vector<double>> slots(kSlots);
  for (const Span& span : kSpans) {
    auto state = span.source == kNoState ? std::vector<double>(state_size) : slots[span.source];
    for (int token = span.first; token < span.end; ++token) advance(token, state);
    if (span.target != kNoState) slots[span.target] = state;
  }
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// `run(pool, states)` returns the results. Every slot starts as NaN, which spoils a kernel that reads too
// early.
template <class Run>
Table run_both_ways(Test& test, int state_size, const Run& run) {
  Table slots(kSlots, state_size), other_slots(kSlots + 1, state_size);
  ThreadPool five(5);
  const Table whole = run(test.pool, States{slots.out(), kSpans});
  const Table cut = run(five, States{other_slots.out(), token_by_token()});
  for (int token = 0; token < kTokens; ++token)
    test.same_bits("result", cut[token], whole[token], whole.width);
  for (int slot = 0; slot < kSlots; ++slot)
    test.same_bits("state", other_slots[slot], slots[slot], state_size);
  test.gaps_untouched(slots);
  test.gaps_untouched(whole);
  return whole;
}

void check_convolution(Test& test, int channels, int width, bool gated) {
  test.describe("channels", channels, "taps", width, "gated", gated);
  const Table x(kTokens, channels, test.random), before(kTokens, channels, test.random),
      after(kTokens, channels, test.random), taps(width, channels, test.random),
      bias(1, channels, test.random);
  const Table actual =
      run_both_ways(test, (width - 1) * channels, [&](ThreadPool& pool, const States& states) {
        Table result = x;
        Convolution layer{result.out(), taps.in(), bias[0]};
        if (gated) layer.input_gates = before.in(), layer.output_gates = after.in();
        test.kernels.convolve(pool, layer, states);
        return result;
      });
  follow_spans((width - 1) * channels, [&](int token, std::vector<double>& inputs) {
    for (int c = 0; c < channels; ++c) inputs.push_back(x[token][c] * (gated ? before[token][c] : 1));
    for (int c = 0; c < channels; ++c) {
      double sum = bias[0][c];
      for (int tap = 0; tap < width; ++tap) sum += taps[tap][c] * inputs[tap * channels + c];
      test.near("result", actual[token][c], sum * (gated ? after[token][c] : sigmoid(sum)), 2e-5);
    }
    inputs.erase(inputs.begin(), inputs.begin() + channels);
  });
}

PREFOLD_TEST(convolve_matches_reference_however_it_is_cut) {
  for (const int channels : {3, 64, 533}) {
    for (const int width : {1, 3, 4}) {
      for (const bool gated : {false, true}) check_convolution(test, channels, width, gated);
    }
  }
}

std::vector<double> with_length(const float* head, int size, double epsilon, double length) {
  std::vector<double> values(head, head + size);
  for (const double value : values) epsilon += value * value;
  for (double& value : values) value *= length / std::sqrt(epsilon);
  return values;
}

// One head's result before the gate and the norm.
void advance_head(const Scan& scan, int token, int head, double* state, double* result) {
  const int size = scan.key_size(), first_key = head / (scan.heads() / scan.key_heads) * size;
  const float *given_query = scan.queries[token] + first_key, *given_key = scan.keys[token] + first_key;
  std::vector<double> query(given_query, given_query + size), key(given_key, given_key + size);
  if (!scan.skip) {
    query = with_length(given_query, size, scan.length_epsilon, 1 / std::sqrt(size));
    key = with_length(given_key, size, scan.length_epsilon, 1);
  }
  const double softplus = std::log1p(std::exp(double{scan.steps[token][head]} + scan.step_bias[head]));
  const double step = std::clamp<double>(softplus, scan.least_step, scan.most_step);
  for (int column = 0; column < scan.value_size(); ++column, state += size) {
    const double value = scan.values[token][head * scan.value_size() + column];
    double known = 0;
    for (int d = 0; d < size; ++d) known += (state[d] *= std::exp(step * scan.rates[head])) * key[d];
    const double written = scan.skip ? value * step : (value - known) * sigmoid(scan.strengths[token][head]);
    result[column] = scan.skip ? value * scan.skip[head] : 0;
    for (int d = 0; d < size; ++d) result[column] += (state[d] += written * key[d]) * query[d];
  }
}

void check_scan(Test& test, bool delta, int key_size, int value_size) {
  constexpr int kKeyHeads = 2, kHeads = 4;
  test.describe("delta", delta, "key size", key_size, "value size", value_size);
  const int width = kHeads * value_size, group = width / (delta ? kHeads : kKeyHeads);
  Random& random = test.random;
  Table queries(kTokens, kKeyHeads * key_size, random), keys(kTokens, kKeyHeads * key_size, random);
  const Table values(kTokens, width, random), gate(kTokens, width, random), weight(1, width, random),
      steps(kTokens, kHeads, random), strengths(kTokens, kHeads, random), constants(2, kHeads, random);
  const float rates[kHeads] = {-0.01f, -0.3f, -2, -200};
  const Scan scan{queries.out(),
                  keys.out(),
                  values.in(),
                  steps.in(),
                  gate.in(),
                  kKeyHeads,
                  rates,
                  constants[0],
                  0.2f,
                  1.5f,
                  {weight[0], 0.01f},
                  delta ? strengths.in() : Rows<const float>{},
                  0.1f,
                  delta ? nullptr : constants[1]};

  const Table actual = run_both_ways(test, key_size * width, [&](ThreadPool& pool, const States& states) {
    Table result(kTokens, width), own_queries = queries, own_keys = keys;
    Scan own = scan;
    own.queries = own_queries.out(), own.keys = own_keys.out();
    test.kernels.scan(pool, own, states, result.out());
    return result;
  });
  follow_spans(key_size * width, [&](int token, std::vector<double>& state) {
    std::vector<double> y(width), squares(width / group);
    for (int head = 0; head < kHeads; ++head)
      advance_head(scan, token, head, &state[head * value_size * key_size], &y[head * value_size]);
    const auto gated = [&](int c) { return y[c] * gate[token][c] * sigmoid(gate[token][c]); };
    for (int c = 0; c < width; ++c) squares[c / group] += std::pow(delta ? y[c] : gated(c), 2) / group;
    for (int c = 0; c < width; ++c) {
      const double expected = gated(c) * weight[0][c] / std::sqrt(squares[c / group] + scan.norm.epsilon);
      test.near("result", actual[token][c], expected, 1e-4);
    }
  });
}

PREFOLD_TEST(scan_matches_reference_however_it_is_cut) {
  for (const bool delta : {true, false}) {
    for (const int key_size : {5, 32}) {
      for (const int value_size : {3, 12, 24, 32, 48, 64, 150}) check_scan(test, delta, key_size, value_size);
    }
  }
}

}  // namespace
}  // namespace prefold::tests
