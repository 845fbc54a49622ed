// The dot products that an integer kernel is written over, so that an extension can give it others.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

// simd/plain.h says what each means. `bytes` and `shorts` take the same inputs for every lane.
struct OrdinaryDots {
  static constexpr int kRows = kIntegerTileRows;  // of a matrix product's tile
  static constexpr int kOffset = kByteOffset;     // that `bytes` wants in its weights
  static constexpr bool kUnrolls = false;         // a whole group's steps

  static PREFOLD_INLINE Ints bytes(Ints sums, Ints w, int32_t x) { return dot_same_bytes(sums, w, x); }
  static PREFOLD_INLINE Ints shorts(Ints sums, Ints w, int32_t x) { return dot_shorts(sums, w, splat(x)); }
  static PREFOLD_INLINE Ints small(Ints sums, Ints w, Ints x) { return dot_small(sums, w, x); }
  static PREFOLD_INLINE Ints widen(Ints sums) { return widen_small(sums); }
};

}  // namespace prefold::PREFOLD_ISA
