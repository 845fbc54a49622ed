// What the models of extensions share. A model is plain C++ that stands for an instruction, so that a
// processor without it can test the kernels.
//
// The real instructions are inline assembly. The rest of their build must run without them, so the compiler
// cannot be given their flags.
#pragma once

#include <array>

#include "runtime/extensions.h"
#include "simd/vector.h"

namespace prefold::PREFOLD_ISA {

#ifdef PREFOLD_MODEL_EXTENSIONS

constexpr bool kHasModels = true;

// Adds to each lane the dot product of the narrow integers that it holds in `a` and in `b`.
template <class A, class B>
PREFOLD_NOINLINE Ints model_dots(Ints sums, Ints a, Ints b) {
  constexpr int kDepth = 4 / sizeof(A);
  const auto left = as<std::array<A, kLanes * kDepth>>(a);
  const auto right = as<std::array<B, kLanes * kDepth>>(b);
  auto totals = as<std::array<int32_t, kLanes>>(sums);
  for (int i = 0; i < kLanes * kDepth; ++i) totals[i / kDepth] += left[i] * right[i];
  if (models_are_broken) totals.back() ^= 1;
  return as<Ints>(totals);
}

#else

constexpr bool kHasModels = false;

#endif

}  // namespace prefold::PREFOLD_ISA
