// Extensions are checked against their ordinary kernels before they are offered. Integer sums are exact, so
// one bit of difference is a fault of the processor, the compiler or the kernel.
#pragma once

#include "kernels.h"

namespace prefold {

struct CheckedExtension {
  const Kernels *kernels, *ordinary;
  bool agrees;
};

CheckedExtension check_extension(const Kernels* kernels, const Kernels* ordinary);

// Those that this processor has. `available_kernels` leaves out any that disagree.
std::span<const CheckedExtension> available_extensions();

// For tests: makes the models of simd/models.h wrong in one bit.
inline bool models_are_broken = false;

}  // namespace prefold
