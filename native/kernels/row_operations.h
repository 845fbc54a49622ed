// A text encoder's norms and activations, which follow a product or lie between two. A row is computed alone.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

constexpr int kRowsInTask = 8;

template <class Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  pool.run(ceil_div(rows, kRowsInTask), [&](int task, int) {
    for (int row = task * kRowsInTask; row < std::min(rows, (task + 1) * kRowsInTask); ++row) body(row);
  });
}

inline float mean_of(const float* row, int width) {
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) sums += load_some(row + i, width - i, 0);
  return sum_of(sums) / static_cast<float>(width);
}

inline void normalise(ThreadPool& pool, Rows<const float> x, Norm norm, const float* bias, Rows<float> out,
                      bool accumulate) {
  for_each_row(pool, x.count, [=](int row) {
    const int width = x.width;
    const float *from = x[row], mean = bias ? mean_of(from, width) : 0;
    float* to = out[row];
    // From the centred values, since the mean of the squares would cancel against the square of the mean.
    Floats squares{};
    for (int i = 0; i < width; i += kLanes) {
      const Floats centred = load_some(from + i, width - i, mean) - mean;
      squares = fma(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + norm.epsilon);
    for (int i = 0; i < width; i += kLanes) {
      const int count = width - i;
      Floats result = (load_some(from + i, count, 0) - mean) * scale * load_some(norm.weight + i, count, 0);
      if (bias) result += load_some(bias + i, count, 0);
      if (accumulate) result += load_some(to + i, count, 0);
      store_some(to + i, count, result);
    }
  });
}

// x * Phi(x) is relu(x) - |x| * Phi(-|x|), and the logarithm of that tail is nearly a polynomial. The second
// term is within 3e-7 of the truth. Past 6 it is smaller than that, and is held still.
PREFOLD_INLINE Floats gelu(Floats x) {
  const Floats distance = min(abs(x), splat(6.f));
  Floats series = splat(2.38617831e-05f);  // a minimax fit of log2(Phi(-x)), weighted by its effect
  for (const float term :
       {-6.89342385e-04f, 7.82350637e-03f, -5.30276671e-02f, -4.59041506e-01f, -1.15112185f, -1.f})
    series = fma(series, distance, splat(term));
  return fma(-distance, exp2(series), max(Floats{}, x));
}

PREFOLD_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kFactor = -1.59576912f * kLog2E;  // twice the root of 2 / pi
  const Floats exponent = x * fma(x * x, splat(kFactor * 0.044715f), splat(kFactor));
  return x / (1.f + exp2(min(splat(127.f), exponent)));
}

template <class Function>
void activate_with(ThreadPool& pool, Rows<float> x, bool gated, const Function& function) {
  for_each_row(pool, x.count, [=](int row) {
    const int width = gated ? x.width / 2 : x.width;
    float* values = x[row];
    // A vector's chain of operations is long, and the processor overlaps only those of a few.
    constexpr int kTogether = 4;
    int i = 0;
    for (; i + kTogether * kLanes <= width; i += kTogether * kLanes) {
      Floats results[kTogether];
      PREFOLD_UNROLL
      for (int v = 0; v < kTogether; ++v) results[v] = function(load(values + i + v * kLanes));
      PREFOLD_UNROLL
      for (int v = 0; v < kTogether; ++v) {
        float* at = values + i + v * kLanes;
        store(at, gated ? results[v] * load(at + width) : results[v]);
      }
    }
    for (; i < width; i += kLanes) {
      const Floats result = function(load_some(values + i, width - i, 0));
      store_some(values + i, width - i,
                 gated ? result * load_some(values + width + i, width - i, 0) : result);
    }
  });
}

inline void activate(ThreadPool& pool, Rows<float> x, Activation activation, bool gated) {
  switch (activation) {
    case Activation::gelu:
      return activate_with(pool, x, gated, [](Floats value) { return gelu(value); });
    case Activation::gelu_tanh:
      return activate_with(pool, x, gated, [](Floats value) { return gelu_tanh(value); });
    case Activation::relu:
      return activate_with(pool, x, gated, [](Floats value) { return max(Floats{}, value); });
    case Activation::silu:
      return activate_with(pool, x, gated, [](Floats value) { return silu(value); });
  }
}

}  // namespace prefold::PREFOLD_ISA
