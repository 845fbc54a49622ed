// The arithmetic of attention, on one chunk of keys at fixed absolute positions.
//
// A score sums over dimensions in order, and an output sums over keys in order, each in its own lane. So
// however queries are grouped and wherever a sum is paused, the bits are the same.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

constexpr int kChunkBlocks = 4;
constexpr int kChunk = kChunkBlocks * kBlockSlots;

struct Chunk {
  const std::byte* blocks[kChunkBlocks];

  template <class T>
  const T* block(ptrdiff_t index) const {
    return reinterpret_cast<const T*>(blocks[index]);
  }
};

// Scores kRows queries against kVectors vectors of keys, from key `first` of the chunk on.
template <int kRows, int kVectors, class T>
void score_tile(const float* queries, int width, const Chunk& chunk, const Chunk& next, int first,
                float* scores, ptrdiff_t stride) {
  const T *keys[kVectors], *ahead[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const int key = first + v * kLanes;
    keys[v] = chunk.block<T>(key / kBlockSlots) + key % kBlockSlots;
    ahead[v] = next.block<T>(key / kBlockSlots);
  }
  Floats sums[kRows][kVectors] = {};
  for (int pair = 0; pair < width; pair += 2) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; v += kBlockSlots / kLanes)
      __builtin_prefetch(ahead[v] + pair * kBlockSlots, 0, 2);
    PREFOLD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const ptrdiff_t d = pair + i;
      Floats k[kVectors];
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) k[v] = load(keys[v] + d * kBlockSlots);
      PREFOLD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats q = splat(queries[ptrdiff_t{r} * width + d]);
        PREFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(q, k[v], sums[r][v]);
      }
    }
  }
  PREFOLD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) store(scores + r * stride + first + v * kLanes, sums[r][v]);
  }
}

// Adds the weighted values of keys [first, end) of the chunk to kVectors vectors of kRows outputs.
template <int kRows, int kVectors, class T>
void mix_tile(const float* weights, ptrdiff_t stride, const Chunk& chunk, const Chunk& next, int first,
              int end, int width, int dimension, float* outputs) {
  Floats sums[kRows][kVectors];
  PREFOLD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = load(outputs + r * width + dimension + v * kLanes);
  }
  for (ptrdiff_t key = first; key < end;) {
    const ptrdiff_t block = key / kBlockSlots, stop = std::min<ptrdiff_t>(end, (block + 1) * kBlockSlots);
    const ptrdiff_t offset = (kBlockSlots + key % kBlockSlots) * width + dimension;
    const T* value = chunk.block<T>(block) + offset;
    // The passes over a block's dimensions fetch the next one in the order of its addresses.
    const T* ahead =
        next.block<T>(block) + kBlockSlots * (width + dimension) + key % kBlockSlots * kVectors * kLanes;
    for (; key < stop; ++key, value += width, ahead += kVectors * kLanes) {
      PREFOLD_UNROLL
      for (int d = 0; d < kVectors * kLanes; d += 64 / sizeof(T)) __builtin_prefetch(ahead + d, 0, 2);
      Floats x[kVectors];
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) x[v] = load(value + v * kLanes);
      PREFOLD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats weight = splat(weights[r * stride + key]);
        PREFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(weight, x[v], sums[r][v]);
      }
    }
  }
  PREFOLD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) store(outputs + r * width + dimension + v * kLanes, sums[r][v]);
  }
}

// Applies a soft cap to the whole vectors that hold scores [first, end). An infinite score comes of a key
// that overflowed the cache, so it becomes NaN and fails its row.
inline void cap_scores(float* scores, int first, int end, float cap) {
  const float inverse = 1 / cap;
  for (int i = first / kLanes * kLanes; i < end; i += kLanes) {
    const Floats x = load(scores + i);
    store(scores + i, cap * tanh(x * inverse) + (x - x));
  }
}

// The largest of scores [first, end) and the sink. The rest of their vectors becomes minus infinity.
inline float find_peak(float* scores, int first, int end, float sink) {
  const int start = first / kLanes * kLanes, stop = round_up(end, kLanes);
  std::fill(scores + start, scores + first, -kInfinity);
  std::fill(scores + end, scores + stop, -kInfinity);
  // From both ends at once, which halves the chain of comparisons.
  Floats peaks = splat(sink);
  for (int i = start, j = stop - kLanes; i <= j; i += kLanes, j -= kLanes)
    peaks = max(peaks, max(load(scores + i), load(scores + j)));
  return max_of(peaks);
}

// Turns base-2 scores [first, end) into unnormalised weights, and returns their sum with the sink's. A sink
// of minus infinity adds nothing. A key's lane is fixed by its position.
inline float exponentiate(float* scores, int first, int end, float sink) {
  const int start = first / kLanes * kLanes, stop = round_up(end, kLanes);
  const float peak = find_peak(scores, first, end, sink);
  Floats total{};
#pragma GCC unroll 4
  for (int i = start; i < stop; i += kLanes) {
    const Floats weights = exp2(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_of(total) + exp2(splat(sink - peak))[0];
}

}  // namespace prefold::PREFOLD_ISA
