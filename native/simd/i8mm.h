// I8MM's matrix product, on the vectors of neon.h.
#pragma once

#include "simd/vector.h"

namespace prefold::PREFOLD_ISA::i8mm {

// Each operand is two runs of 8 signed bytes. The lanes gain a0.b0, a0.b1, a1.b0 and a1.b1.
// It is volatile so that a run of them stays in order, or Clang spills.
PREFOLD_INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
  // Clang 14 ignores the architecture unless a feature that it knows, such as simd, follows.
  asm volatile(".arch armv8.6-a+simd+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

}  // namespace prefold::PREFOLD_ISA::i8mm
