// Lists the kernel builds that this processor can run, by asking it for its instruction sets.
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace prefold {

#define PREFOLD_DECLARE(isa) \
  namespace isa {            \
  const Kernels* kernels();  \
  }
PREFOLD_DECLARE(avx512)
PREFOLD_DECLARE(avx2)
PREFOLD_DECLARE(neon)
PREFOLD_DECLARE(plain)

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
#if defined(PREFOLD_HAS_AVX512) && defined(PREFOLD_EMULATE_AVX512)
  found.push_back(avx512::kernels());
#elif defined(PREFOLD_HAS_AVX512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    found.push_back(avx512::kernels());
#endif
#if defined(PREFOLD_HAS_AVX2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2::kernels());
#endif
#if defined(PREFOLD_HAS_NEON) && defined(__APPLE__)
  found.push_back(neon::kernels());
#elif defined(PREFOLD_HAS_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(neon::kernels());
#endif
#if defined(PREFOLD_HAS_PLAIN)
  found.push_back(plain::kernels());
#endif
  return found;
}

}  // namespace prefold
