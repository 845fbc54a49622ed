// Gated DeltaNet and Mamba-2, token by token, with the gates and norms before and after.
//
// A head's state is [key size][value size], and its columns never meet. So it is stored as strips of columns,
// each small enough for L1, and a task takes one strip through every span in order. Every sum runs down a
// column in its own lane, so nothing about spans, strips or threads can change a bit.
#pragma once

#include "kernels/convolution.h"

namespace prefold::PREFOLD_ISA {

// Each vector of a strip's row takes three registers: what is written, the result, and the next lookup. Four
// vectors give the eight sums in flight that two units of latency 4 need, and fit in 16 registers.
constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

// Each head's decay and the weight of its write, for one token.
struct Factors {
  float decay, weight;
};

inline void scale_to_length(float* head, int size, float epsilon, float length) {
  const float mean = 1 / static_cast<float>(size);
  const float scale = inverse_rms(head, size, epsilon * mean) * std::sqrt(mean) * length;
  for (int d = 0; d < size; ++d) head[d] *= scale;
}

inline void prepare_token(const Scan& scan, int token, Factors* factors) {
  const bool is_delta = scan.strengths.data;
  for (int head = 0; head < scan.heads(); ++head) {
    const float x = scan.steps[token][head] + scan.step_bias[head];
    const float step = std::clamp(x > 20 ? x : std::log1p(std::exp(x)), scan.least_step, scan.most_step);
    // The vector layer's exp gives no subnormal number, which would slow down every product of the strip.
    factors[head] = {exp(splat(step * scan.rates[head]))[0],
                     is_delta ? 1 / (1 + std::exp(-scan.strengths[token][head])) : step};
  }
  const int size = scan.key_size();
  for (int head = 0; is_delta && head < scan.key_heads; ++head) {
    scale_to_length(scan.queries[token] + head * size, size, scan.length_epsilon,
                    1 / std::sqrt(static_cast<float>(size)));
    scale_to_length(scan.keys[token] + head * size, size, scan.length_epsilon, 1);
  }
}

inline void finish_token(const Scan& scan, int token, float* row) {
  const bool is_delta = scan.strengths.data;
  const int group = scan.values.width / (is_delta ? scan.heads() : scan.key_heads);
  for (int first = 0; first < scan.values.width; first += group) {
    const auto multiply = [&](const auto& factor) {
      for (int c = 0; c < group; c += kLanes) {
        const auto part = [&](const float* from) { return load_some(from + first + c, group - c, 0); };
        store_some(row + first + c, group - c, part(row) * factor(part));
      }
    };
    const auto gate = [&] { multiply([&](const auto& part) { return silu(part(scan.gate[token])); }); };
    if (!is_delta) gate();
    const float scale = inverse_rms(row + first, group, scan.norm.epsilon);
    multiply([&](const auto& part) { return part(scan.norm.weight) * scale; });
    if (is_delta) gate();
  }
}

// `columns` of one head's state, in kVectors vectors. They are all full if kWhole.
template <bool kDelta, int kVectors, bool kWhole>
class Strip {
 public:
  Strip(const Scan& scan, const States& states, int head, int first_column, int columns)
      : scan_(scan),
        states_(states),
        head_(head),
        rows_(scan.key_size()),
        columns_(columns),
        first_key_(head / (scan.heads() / scan.key_heads) * rows_),
        first_value_(head * scan.value_size() + first_column) {}

  // `spare` has room for a strip, and stands in for a slot that is kNoState.
  PREFOLD_NOINLINE void run(const Factors* factors, Rows<float> out, float* spare) const {
    for (const Span& span : states_.spans) {
      if (span.source == kNoState) std::fill_n(spare, rows_ * width(), 0.f);
      const float* from = in_slot(span.source, spare);
      float* to = in_slot(span.target, spare);
      const Span& next = &span == &states_.spans.back() ? span : (&span)[1];

      Floats lookups[kVectors] = {};
      if constexpr (kDelta) look_up(from, scan_.keys[span.first] + first_key_, lookups);
      for (int token = span.first; token < span.end; ++token, from = to) {
        // The next span's source is fetched during the last token, and its target during the one before.
        const float* wanted = in_slot(token + 1 == span.end ? next.source : next.target, spare);
        prefetch_inputs(token + 2);
        advance(token, factors[ptrdiff_t{token} * scan_.heads() + head_], from, to, wanted, lookups,
                out[token] + first_value_);
      }
    }
  }

 private:
  PREFOLD_INLINE int width() const { return kWhole ? kVectors * kLanes : columns_; }

  PREFOLD_INLINE Floats get(const float* row, int v) const {
    return load_some(row + v * kLanes, width() - v * kLanes, 0);
  }

  PREFOLD_INLINE void put(float* row, int v, Floats x) const {
    store_some(row + v * kLanes, width() - v * kLanes, x);
  }

  float* in_slot(int slot, float* spare) const {
    return slot == kNoState ? spare : states_.slots[slot] + ptrdiff_t{first_value_} * rows_;
  }

  // Rows of a step lie too far apart for the processor to foresee.
  PREFOLD_INLINE void prefetch_inputs(int token) const {
    if (token >= scan_.values.count) return;
    prefetch_floats(scan_.queries[token] + first_key_, rows_);
    prefetch_floats(scan_.keys[token] + first_key_, rows_);
    prefetch_floats(scan_.values[token] + first_value_, width());
  }

  // What the state returns for a key. `advance` makes the same sums for the token after its own.
  PREFOLD_INLINE void look_up(const float* state, const float* key, Floats* sums) const {
    for (int row = 0; row < rows_; ++row, state += width()) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] = fma(get(state, v), splat(key[row]), sums[v]);
    }
  }

  // One pass over the strip, which also prefetches the strip at `wanted`.
  PREFOLD_INLINE void advance(int token, Factors factors, const float* from, float* to, const float* wanted,
                              Floats* lookups, float* result) const {
    const float *query = scan_.queries[token] + first_key_, *key = scan_.keys[token] + first_key_;
    const float* next_key = scan_.keys[std::min(token + 1, scan_.keys.count - 1)] + first_key_;
    const Floats decay = splat(factors.decay);
    Floats written[kVectors], sums[kVectors];
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats value = get(scan_.values[token] + first_value_, v);
      written[v] = (kDelta ? value - lookups[v] * decay : value) * factors.weight;
      sums[v] = kDelta ? Floats{} : value * scan_.skip[head_];
      lookups[v] = Floats{};
    }
    const int rows = rows_;
    for (int row = 0; row < rows; ++row, from += width(), to += width(), wanted += width()) {
      const Floats k = splat(key[row]), q = splat(query[row]), next_k = splat(next_key[row]);
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % kLineFloats == 0) __builtin_prefetch(wanted + v * kLanes, 0, 2);
        const Floats state = fma(get(from, v), decay, k * written[v]);
        put(to, v, state);
        sums[v] = fma(state, q, sums[v]);
        if constexpr (kDelta) lookups[v] = fma(state, next_k, lookups[v]);
      }
    }
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) put(result, v, sums[v]);
  }

  const Scan& scan_;
  const States& states_;
  const int head_, rows_, columns_, first_key_, first_value_;
};

template <bool kDelta>
void scan(ThreadPool& pool, const Scan& scan, const States& states, Rows<float> out) {
  const ptrdiff_t heads = scan.heads();
  auto* factors = reinterpret_cast<Factors*>(pool.shared_scratch(out.count * heads * sizeof(Factors)));
  pool.run(out.count, [&](int token, int) { prepare_token(scan, token, factors + token * heads); });

  const int strips = ceil_div(scan.value_size(), kStripColumns);
  pool.reserve_thread_scratch(sizeof(float) * scan.key_size() * kStripColumns);
  pool.run(scan.heads() * strips, [&](int task, int thread) {
    const int head = task / strips, first = task % strips * kStripColumns;
    const int columns = std::min(kStripColumns, scan.value_size() - first);
    float* spare = reinterpret_cast<float*>(pool.thread_scratch(thread));
    if (columns % kLanes)
      return Strip<kDelta, kStripVectors, false>(scan, states, head, first, columns).run(factors, out, spare);
    with_constant<kStripVectors>(columns / kLanes, [&](auto vectors) {
      Strip<kDelta, vectors(), true>(scan, states, head, first, columns).run(factors, out, spare);
    });
  });

  pool.run(out.count, [&](int token, int) { finish_token(scan, token, out[token]); });
}

}  // namespace prefold::PREFOLD_ISA
