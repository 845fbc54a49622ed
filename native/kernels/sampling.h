// From a row of logits to a token: penalty, temperature, top-k, top-p, min-p, in transformers' order.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

struct Candidate {
  float value;
  int32_t token;

  // Likeliest first. The order is total, so no result depends on how the sort treats ties.
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

// Leaves the k largest in order. The heap's front is the weakest so far, and few values get past it.
inline void top_k(const float* values, int count, int k, Candidate* out) {
  for (int i = 0; i < k; ++i) out[i] = {values[i], i};
  std::make_heap(out, out + k);
  for (int i = k; i < count; ++i) {
    if (values[i] <= out[0].value) continue;
    std::pop_heap(out, out + k);
    out[k - 1] = {values[i], i};
    std::push_heap(out, out + k);
  }
  std::sort_heap(out, out + k);
}

// Masked logits stay finite, since an infinite one fails the row. Multiplying by zero keeps a NaN.
inline void apply_mask(const float* logits, int count, std::string_view allowed, float* out) {
  constexpr float kForbidden = std::numeric_limits<float>::lowest() / 2;
  Ints lane_bits{};
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  for (int i = 0; i < count; i += kLanes) {
    const Ints bits = splat(read<int32_t>(allowed.data() + i / 32 * 4) >> i % 32) & lane_bits;
    const Floats x = load_some(logits + i, count - i, 0);
    store_some(out + i, count - i, bits != 0 ? x : x * 0.f + kForbidden);
  }
}

// NaN unless all are finite.
inline float finite_peak(const float* values, int count) {
  Floats peaks = splat(values[0]), poison{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load_some(values + i, count - i, values[0]);
    peaks = max(peaks, x);
    poison = fma(x, Floats{}, poison);
  }
  return max_of(peaks) + sum_of(poison);
}

// Stores exp((logit - peak) / temperature) and returns the sum.
inline double weigh(const float* logits, int count, float peak, float temperature, float* weights) {
  constexpr int kBatch = 1024;  // float32 would lose the tail of a whole vocabulary
  double total = 0;
  for (int start = 0; start < count; start += kBatch) {
    Floats sums{};
    for (int i = start; i < std::min(count, start + kBatch); i += kLanes) {
      const Floats x = exp((load_some(logits + i, count - i, -kInfinity) - peak) / temperature);
      store_some(weights + i, count - i, x);
      sums += x;
    }
    total += sum_of(sums);
  }
  return total;
}

inline double mass(const Candidate* candidates, int count) {
  double total = 0;
  for (int i = 0; i < count; ++i) total += candidates[i].value;
  return total;
}

// The first candidate at which the running sum passes `target`, or else the last.
inline int passing(const Candidate* candidates, int count, double target) {
  int i = 0;
  for (double sum = candidates[0].value; sum <= target && i + 1 < count;) sum += candidates[++i].value;
  return i;
}

// Leaves the tokens that can be sampled in `candidates`, with their weights, and returns how many they are.
inline int narrow(const float* logits, int count, float peak, const Draw& draw, float* weights,
                  Candidate* candidates) {
  double total = weigh(logits, count, peak, draw.temperature, weights);
  int kept = 0;
  if (draw.top_k > 0 && draw.top_k < count) {
    top_k(logits, count, kept = draw.top_k, candidates);
    for (int i = 0; i < kept; ++i) candidates[i].value = weights[candidates[i].token];
    total = mass(candidates, kept);
  } else {
    // Tokens below this weigh less than 1 - top_p together, so none is in the nucleus and none needs sorting.
    const float floor = std::min(1.f, static_cast<float>((1 - draw.top_p) * total / count));
    for (int i = 0; i < count; ++i) {
      if (weights[i] >= floor && weights[i] > 0) candidates[kept++] = {weights[i], i};
    }
    if (draw.top_p < 1) std::sort(candidates, candidates + kept);
  }
  // Reaching top-p exactly is enough.
  if (draw.top_p < 1) kept = passing(candidates, kept, std::nextafter(draw.top_p * total, 0.0)) + 1;
  const auto unlikely = [&](const Candidate& c) { return c.value < draw.min_p || c.value == 0; };
  return static_cast<int>(std::remove_if(candidates, candidates + kept, unlikely) - candidates);
}

inline void report_raw(const float* logits, int count, float* weights, Candidate* candidates,
                       const Choices& out, int row) {
  const float peak = finite_peak(logits, count);
  const auto log_total = static_cast<float>(std::log(weigh(logits, count, peak, 1, weights)));
  out.logprobs[row] = logits[out.tokens[row]] - peak - log_total;
  if (out.top_tokens.width > 0) top_k(logits, count, out.top_tokens.width, candidates);
  for (int i = 0; i < out.top_tokens.width; ++i) {
    out.top_tokens[row][i] = candidates[i].token;
    out.top_logprobs[row][i] = candidates[i].value - peak - log_total;
  }
}

inline void report_processed(const float* logits, float peak, float temperature, Candidate* candidates,
                             int kept, const Choices& out, int row) {
  const auto log_total = static_cast<float>(std::log(mass(candidates, kept)));
  const auto logprob = [&](int32_t token) { return (logits[token] - peak) / temperature - log_total; };
  out.logprobs[row] = logprob(out.tokens[row]);
  std::partial_sort(candidates, candidates + std::min(kept, out.top_tokens.width), candidates + kept);
  for (int i = 0; i < out.top_tokens.width; ++i) {
    out.top_tokens[row][i] = i < kept ? candidates[i].token : kNoToken;
    out.top_logprobs[row][i] = i < kept ? logprob(candidates[i].token) : -kInfinity;
  }
}

inline void sample(ThreadPool& pool, Rows<const float> all_logits, const Draw* draws, const Choices& out) {
  const int count = all_logits.width;
  pool.reserve_thread_scratch(count * (sizeof(Candidate) + 2 * sizeof(float)));
  pool.run(all_logits.count, [&](int row, int thread) {
    auto* candidates = reinterpret_cast<Candidate*>(pool.thread_scratch(thread));
    auto *weights = reinterpret_cast<float*>(candidates + count), *penalised = weights + count;
    const float *logits = all_logits[row], *adjusted = logits;
    const Draw& draw = draws[row];

    if (const float penalty = draw.repetition_penalty; penalty != 1) {
      std::copy_n(logits, count, penalised);
      for (const int32_t token : draw.seen) {
        penalised[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
      }
      adjusted = penalised;
    }
    if (!draw.allowed.empty()) {
      apply_mask(adjusted, count, draw.allowed, penalised);
      adjusted = penalised;
    }
    const float peak = finite_peak(adjusted, count);
    if (std::isnan(peak)) {
      out.tokens[row] = kNoToken;
      out.logprobs[row] = std::numeric_limits<float>::quiet_NaN();
      std::fill_n(out.top_tokens[row], out.top_tokens.width, kNoToken);
      std::fill_n(out.top_logprobs[row], out.top_tokens.width, out.logprobs[row]);
      return;
    }

    // Greedy sampling has no distribution, so it reports the softmax.
    const bool greedy = draw.temperature == 0;
    const Draw shape = greedy ? Draw{1, 0, 1, 0, 1, 0, {}} : draw;
    const int kept =
        greedy && !draw.processed ? 0 : narrow(adjusted, count, peak, shape, weights, candidates);
    out.tokens[row] =
        greedy ? static_cast<int32_t>(std::find(adjusted, adjusted + count, peak) - adjusted)
               : candidates[passing(candidates, kept, draw.uniform * mass(candidates, kept))].token;
    if (draw.processed) {
      report_processed(adjusted, peak, shape.temperature, candidates, kept, out, row);
    } else {
      report_raw(logits, count, weights, candidates, out, row);
    }
  });
}

}  // namespace prefold::PREFOLD_ISA
