// Vectors of PREFOLD_LANES numbers. The compiler supplies arithmetic, comparison and selection.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels.h"

#define PREFOLD_INLINE inline __attribute__((always_inline))
#define PREFOLD_INLINE_LAMBDA __attribute__((always_inline))
#define PREFOLD_NOINLINE __attribute__((noinline))
#define PREFOLD_UNROLL _Pragma("GCC unroll 32")

namespace prefold::PREFOLD_ISA {

constexpr int kLanes = PREFOLD_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
PREFOLD_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
PREFOLD_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PREFOLD_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps the sign of a zero, so the compiler drops it and leaves a broadcast.
PREFOLD_INLINE Floats splat(float value) { return value - Floats{}; }
PREFOLD_INLINE Ints splat(int32_t value) { return value - Ints{}; }

}  // namespace prefold::PREFOLD_ISA
