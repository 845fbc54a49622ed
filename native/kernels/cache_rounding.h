// Rounds the queries, keys, values and weights of integer attention, each vector with a scale of its own.
//
// The scales are chosen so that no sum of products can overflow, at any size of head. A vector that is not
// finite becomes zeros with a scale of NaN.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

// The lower half of each element of the two vectors, side by side.
template <class Part>
PREFOLD_INLINE Ints narrow(Ints first, Ints second) {
  typedef Part Parts __attribute__((vector_size(sizeof(Ints))));
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) PREFOLD_INLINE_LAMBDA {
    return as<Ints>(__builtin_shufflevector(as<Parts>(first), as<Parts>(second), 2 * kLane...));
  }(std::make_index_sequence<sizeof(Ints) / sizeof(Part)>{});
}

// Rounds numbers so that `bound` becomes `largest`.
struct Rounding {
  bool is_finite;
  float factor, scale;

  PREFOLD_INLINE Rounding(float bound, float largest) : is_finite(bound < kInfinity) {
    bound += 0x1p-100f;
    factor = largest / bound;
    scale = is_finite ? bound * (1 / largest) : std::numeric_limits<float>::quiet_NaN();
  }

  // The integers are in the lower 16 bits.
  PREFOLD_INLINE Ints operator()(Floats x) const {
    return is_finite ? as<Ints>(fma(x, splat(factor), splat(kRounder))) : Ints{};
  }
};

// For a query or a key, since a dot product is at most the product of two lengths. The step is the length
// over 2^15, so a few large dimensions leave the others enough bits. Pairs of dimensions go kStride shorts
// apart.
template <int kStride>
float round_by_length(const float* x, int size, int16_t* shorts) {
  Floats squares{};
  for (int d = 0; d < size; d += kLanes) {
    const Floats part = load_some(x + d, size - d, 0);
    squares = fma(part, part, squares);
  }
  // The floor covers squares that underflow.
  const Rounding rounding(std::sqrt(sum_of(squares) + 0x1p-100f), INT16_MAX);
  for (int d = 0; d < round_up(size, 16); d += kLanes, shorts += kLanes / 2 * kStride) {
    const Ints integers = d < size ? rounding(load_some(x + d, size - d, 0)) : Ints{};
    const Ints pairs = narrow<int16_t>(integers, integers);
    if constexpr (kStride == 2) {
      std::memcpy(shorts, &pairs, sizeof pairs / 2);
    } else {
      PREFOLD_UNROLL
      for (int i = 0; i < kLanes / 2; ++i) write(shorts + i * kStride, pairs[i]);
    }
  }
  return rounding.scale;
}

// For a value. Its dimensions go kStride bytes apart.
template <int kStride>
float round_by_peak(const float* x, int size, int8_t* bytes) {
  Floats peaks{}, spoiled{};
  for (int d = 0; d < size; d += kLanes) {
    const Floats part = load_some(x + d, size - d, 0);
    peaks = max(peaks, abs(part));
    spoiled += part - part;
  }
  const Rounding rounding(max_of(peaks) + sum_of(spoiled), INT8_MAX);
  for (int d = 0; d < size; d += kLanes) {
    const Ints integers = rounding(load_some(x + d, size - d, 0));
    PREFOLD_UNROLL
    for (int i = 0; i < kLanes; ++i) bytes[ptrdiff_t{d + i} * kStride] = static_cast<int8_t>(integers[i]);
  }
  return rounding.scale;
}

// `dot_small` may keep two sums of 16 bits, one for the first two of every four weights and one for the
// others. Each has room for weights that add up to 258, and rounding adds at most 4. Some processors take
// only signed bytes.
constexpr float kWeightSum = kHasShortSums || kByteOffset ? 250 : 125;

// For weights, which are not negative: the larger of those two sums, from each lane's.
PREFOLD_INLINE float bound_of_weights(Floats sums) {
  constexpr auto kAll = std::make_index_sequence<kLanes>{};
  if constexpr (kLanes > 8) sums += swap_lanes<8 % kLanes>(sums, kAll);
  if constexpr (kLanes > 4) sums += swap_lanes<4 % kLanes>(sums, kAll);
  sums += swap_lanes<1>(sums, kAll);
  return max(swap_lanes<2>(sums, kAll), sums)[0] + (sums - sums)[2];
}

// Takes the running totals of each lane's weights. Since it is those that are rounded, many small weights
// beside a large one are not all lost.
template <int kVectors>
PREFOLD_INLINE float round_by_sum(const Floats (&totals)[kVectors], float bound, uint8_t* bytes) {
  const Rounding rounding(bound, kWeightSum);
  Ints before = rounding(Floats{});
  PREFOLD_UNROLL
  for (int v = 0; v < kVectors; v += 4) {
    Ints steps[4];
    PREFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Ints total = rounding(totals[v + i]);
      steps[i] = total - before;
      before = total;
    }
    write(bytes + v * kLanes,
          narrow<int8_t>(narrow<int16_t>(steps[0], steps[1]), narrow<int16_t>(steps[2], steps[3])));
  }
  return rounding.scale;
}

}  // namespace prefold::PREFOLD_ISA
