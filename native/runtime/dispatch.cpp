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
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(PREFOLD_EMULATE_AVX512)
  const bool has_avx512 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
  if (has_avx512) found.push_back(avx512::kernels());
  if (has_avx2) found.push_back(avx2::kernels());
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(neon::kernels());
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(neon::kernels());
#endif
  found.push_back(plain::kernels());
  return found;
}

}  // namespace prefold
