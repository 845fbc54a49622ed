// The short causal convolution of a recurrent layer, which carries its last inputs from span to span.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

constexpr int kLineFloats = 16;

inline void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += kLineFloats) __builtin_prefetch(from + i, 0, 2);
}

// A task takes a band of channels through every span in order, so spans that depend on each other need no
// barrier. Its taps and history stay in L1.
constexpr int kBandChannels = 256;

// One token. `history` is [taps - 1][kBandChannels], and moves on by one.
PREFOLD_INLINE void convolve_token(const Convolution& layer, int token, int first, int channels,
                                   float* history) {
  const Rows<const float> taps = layer.taps;
  const int past = taps.count - 1;
  const bool gated = layer.input_gates.data;
  float* row = layer.x[token];
  for (int c = 0; c < channels; c += kLanes) {
    const auto part = [&](const float* from) { return load_some(from + first + c, channels - c, 0); };
    const Floats x = gated ? part(row) * part(layer.input_gates[token]) : part(row);
    Floats sum = fma(part(taps[past]), x, part(layer.bias)), newer = x;
    for (int tap = past - 1; tap >= 0; --tap) {
      const Floats older = load(history + tap * kBandChannels + c);
      store(history + tap * kBandChannels + c, newer);
      sum = fma(part(taps[tap]), older, sum);
      newer = older;
    }
    store_some(row + first + c, channels - c, gated ? sum * part(layer.output_gates[token]) : silu(sum));
  }
}

inline void convolve(ThreadPool& pool, const Convolution& layer, const States& states) {
  constexpr int kTokensAhead = 2;
  const int past = layer.taps.count - 1, width = layer.x.width;
  pool.reserve_thread_scratch(past * kBandChannels * sizeof(float));
  pool.run(ceil_div(width, kBandChannels), [&](int band, int thread) {
    const int first = band * kBandChannels, channels = std::min(kBandChannels, width - first);
    float* history = reinterpret_cast<float*>(pool.thread_scratch(thread));
    const auto saved = [&](int slot) { return states.slots[slot] + ptrdiff_t{first} * past; };
    for (const Span& span : states.spans) {
      if (&span != &states.spans.back() && (&span)[1].source != kNoState)
        prefetch_floats(saved((&span)[1].source), past * channels);
      if (span.source == kNoState || channels < kBandChannels)
        std::fill_n(history, past * kBandChannels, 0.f);
      for (int tap = 0; tap < past && span.source != kNoState; ++tap)
        std::copy_n(saved(span.source) + tap * channels, channels, history + tap * kBandChannels);
      for (int token = span.first; token < span.end; ++token) {
        if (token + kTokensAhead < layer.x.count)
          prefetch_floats(layer.x[token + kTokensAhead] + first, channels);
        convolve_token(layer, token, first, channels, history);
      }
      for (int tap = 0; tap < past && span.target != kNoState; ++tap)
        std::copy_n(history + tap * kBandChannels, channels, saved(span.target) + tap * channels);
    }
  });
}

}  // namespace prefold::PREFOLD_ISA
