// An extension is checked against its ordinary kernels before a job uses it. Integer sums are exact, so
// one bit of difference is a fault of the processor, the compiler or the kernel.
#pragma once

#include "kernels.h"

namespace prefold {

struct Extension {
  const Kernels *kernels, *ordinary;

  // Run only on request, so that a job which names the ordinary kernels meets none of the extension's
  // instructions.
  bool passes_check() const;
};

// Those that this processor has.
std::span<const Extension> available_extensions();

// For tests: makes the models of simd/models.h wrong in one bit.
inline bool models_are_broken = false;

}  // namespace prefold
