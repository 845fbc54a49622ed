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
  const std::byte* blocks[kChunkBlocks];  // past the last one in use, that one again

  template <class T>
  const T* block(ptrdiff_t index) const {
    return reinterpret_cast<const T*>(blocks[index]);
  }
};

// The most blocks that a tile spans: 16 keys each when it scores, and 16 dimensions when it mixes. A tile of
// few rows is wider, so that it has enough sums in flight.
constexpr int kBlockVectors = kBlockSlots / kLanes;
constexpr int tile_blocks(int rows) { return ceil_div(rows <= 3 ? 4 : kAttentionVectors, kBlockVectors); }

// Only the largest tiles are unrolled far, since they do most of the work and each shape is compiled apart.
constexpr int unrolled_steps(int sums) {
  return sums == kAttentionRows * kAttentionVectors ? kBlockSlots : 2;
}

// Fetches the cache lines that begin in one of several rows of kWidth numbers.
template <int kWidth, class T>
PREFOLD_INLINE void prefetch_row(const T* rows, int row) {
  constexpr int kLine = 64 / sizeof(T);
  PREFOLD_UNROLL
  for (int i = 0; i < kWidth; i += kBlockSlots) {
    if ((row * kWidth + i) % kLine == 0) __builtin_prefetch(rows + row * kWidth + i, 0, 2);
  }
}

// Queries are stored as [width / 16][rows][16], so that a tile finds its own at fixed offsets.
constexpr ptrdiff_t query_offset(ptrdiff_t rows, ptrdiff_t row, size_t d) {
  return (d / kBlockSlots * rows + row) * kBlockSlots + d % kBlockSlots;
}

// Scores kRows of `rows` queries against blocks [first, end) of the chunk, kBlocks at a time. Meanwhile it
// fetches those blocks of `next`.
template <int kRows, int kBlocks, class T>
PREFOLD_NOINLINE void score_tile(const float* queries, ptrdiff_t rows, ptrdiff_t width, const Chunk& chunk,
                                 const Chunk& next, size_t first, size_t end, float* scores,
                                 ptrdiff_t stride) {
  constexpr int kVectors = kBlocks * kBlockVectors, kSteps = unrolled_steps(kRows * kVectors);
  if (width <= 0) __builtin_unreachable();  // or GCC keeps the sums twice
  for (size_t block = first; block < end; block += kBlocks) {
    const T *keys[kBlocks], *ahead[kBlocks];
    PREFOLD_UNROLL
    for (int b = 0; b < kBlocks; ++b)
      keys[b] = chunk.block<T>(block + b), ahead[b] = next.block<T>(block + b);
    Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 1
    for (ptrdiff_t d = 0; d < width; d += kSteps) {
      const float* factors = queries + query_offset(rows, 0, d);
      PREFOLD_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        PREFOLD_UNROLL
        for (int b = 0; b < kBlocks; ++b) prefetch_row<kBlockSlots>(ahead[b] + d * kBlockSlots, step);
        add_products(sums, factors + step, kBlockSlots, [&](int v) PREFOLD_INLINE_LAMBDA {
          return load(keys[v / kBlockVectors] + (d + step) * kBlockSlots + v % kBlockVectors * kLanes);
        });
      }
    }
    PREFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(scores + r * stride + block * kBlockSlots + v * kLanes, sums[r][v]);
    }
  }
}

// Adds the weighted values of keys [first, end) of the chunk to blocks [from, to) of kRows outputs, kBlocks
// at a time. The keys are whole blocks if kWhole, and otherwise lie within one.
template <int kRows, int kBlocks, class T, bool kWhole>
PREFOLD_NOINLINE void mix_tile(const float* weights, const Chunk& chunk, const Chunk& next, size_t first,
                               size_t end, ptrdiff_t width, ptrdiff_t from, ptrdiff_t to, float* outputs) {
  constexpr int kVectors = kBlocks * kBlockVectors, kWidth = kVectors * kLanes;
  constexpr int kSteps = kWhole ? unrolled_steps(kRows * kVectors) : 1;
  if (first >= end) __builtin_unreachable();
  for (ptrdiff_t d = from * kBlockSlots; d < to * kBlockSlots; d += kWidth) {
    Floats sums[kRows][kVectors];
    PREFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = load(outputs + r * width + d + v * kLanes);
    }
#pragma GCC unroll 1
    for (size_t key = first; key < end; key += kSteps) {
      const size_t block = (kWhole ? key : first) / kBlockSlots,
                   slot = kSteps == kBlockSlots ? 0 : key - block * kBlockSlots;
      const T* value = chunk.block<T>(block) + (kBlockSlots + slot) * width + d;
      // The passes over a block's dimensions fetch the next one in the order of its addresses.
      const T* ahead = next.block<T>(block) + kBlockSlots * (width + d) + slot * kWidth;
      PREFOLD_UNROLL
      for (int step = 0; step < kSteps; ++step, value += width) {
        prefetch_row<kWidth>(ahead, step);
        add_products(sums, weights + key + step, kChunk, [value](int v) { return load(value + v * kLanes); });
      }
    }
    PREFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) store(outputs + r * width + d + v * kLanes, sums[r][v]);
    }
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

// Turns base-2 scores [first, end) into unnormalised weights, and returns their sum. A key's lane is fixed by
// its position.
inline float exponentiate(float* scores, int first, int end) {
  const int start = first / kLanes * kLanes, stop = round_up(end, kLanes);
  const float peak = find_peak(scores, first, end, -kInfinity);
  Floats total{};
#pragma GCC unroll 4
  for (int i = start; i < stop; i += kLanes) {
    const Floats weights = exp2(load(scores + i) - peak);
    store(scores + i, weights);
    total += weights;
  }
  return sum_of(total);
}

}  // namespace prefold::PREFOLD_ISA
