// Lists the kernel builds that this processor can run.
#include "runtime/extensions.h"
#include "runtime/processor.h"

namespace prefold {

#define PREFOLD_DECLARE(isa)         \
  namespace isa {                    \
  const Kernels* kernels();          \
  const Kernels* extended_kernels(); \
  }
PREFOLD_DECLARE(avx512)
PREFOLD_DECLARE(avx2)
PREFOLD_DECLARE(neon)
PREFOLD_DECLARE(plain)

namespace {

struct Builds {
  std::vector<const Kernels*> kernels;
  std::vector<Extension> extensions;

  Builds() {
#ifdef PREFOLD_HAS_AVX512
    if (processor::has_avx512()) {
      kernels.push_back(avx512::kernels());
#ifdef PREFOLD_HAS_AMX
      if (processor::has_amx()) extend_last(avx512::extended_kernels());
#endif
    }
#endif
#ifdef PREFOLD_HAS_AVX2
    if (processor::has_avx2()) {
      kernels.push_back(avx2::kernels());
#ifdef PREFOLD_HAS_AVXVNNI
      if (processor::has_avxvnni()) extend_last(avx2::extended_kernels());
#endif
    }
#endif
#ifdef PREFOLD_HAS_NEON
    if (processor::has_neon()) {
      kernels.push_back(neon::kernels());
#ifdef PREFOLD_HAS_I8MM
      if (processor::has_i8mm()) extend_last(neon::extended_kernels(), processor::gains_from_i8mm());
#endif
    }
#endif
#ifdef PREFOLD_HAS_PLAIN
    kernels.push_back(plain::kernels());
#endif
  }

  void extend_last(const Kernels* extended, bool is_faster = true) {
    extensions.push_back({extended, kernels.back()});
    kernels.insert(kernels.end() - is_faster, extended);
  }
};

const Builds& builds() {
  static const Builds found;
  return found;
}

}  // namespace

std::vector<const Kernels*> available_kernels() { return builds().kernels; }
std::span<const Extension> available_extensions() { return builds().extensions; }

}  // namespace prefold
