// AVX-VNNI's dot products, on the vectors of avx2.h.
#pragma once

#include "simd/models.h"

namespace prefold::PREFOLD_ISA::avxvnni {

#ifdef PREFOLD_MODEL_EXTENSIONS

inline Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  return model_dots<int16_t, int16_t>(sums, weights, inputs);
}
inline Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return model_dots<uint8_t, int8_t>(sums, weights, inputs);
}

#else

// Without {vex} these would be encoded as the instructions of AVX-512.
PREFOLD_INLINE Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
  return sums;
}

// The weights are unsigned.
PREFOLD_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
  return sums;
}

#endif

}  // namespace prefold::PREFOLD_ISA::avxvnni
