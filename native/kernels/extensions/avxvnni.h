// The integer formats for AVX-VNNI, which multiplies and adds in one instruction where AVX2 takes up to four.
#pragma once

#include "kernels/ceiling.h"
#include "kernels/integer_formats.h"
#include "simd/avxvnni.h"

namespace prefold::PREFOLD_ISA {

// With no temporaries there is room for 12 sums. Two units of latency 5 need 10 in flight.
struct VnniDots {
  static constexpr int kRows = 6, kOffset = 128;
  // In a loop, GCC keeps the sums in memory. Unrolled, the model is slow to compile.
  static constexpr bool kUnrolls = !kHasModels;

  static PREFOLD_INLINE Ints bytes(Ints sums, Ints w, int32_t x) {
    return avxvnni::dot_bytes(sums, w, splat(x));
  }
  static PREFOLD_INLINE Ints shorts(Ints sums, Ints w, int32_t x) {
    return avxvnni::dot_shorts(sums, w, splat(x));
  }
  static PREFOLD_INLINE Ints small(Ints sums, Ints w, Ints x) { return avxvnni::dot_bytes(sums, w, x); }
  static PREFOLD_INLINE Ints widen(Ints sums) { return sums; }
};

struct Extension {
  static constexpr std::string_view kName = "avxvnni";
  using Dots = VnniDots;
  using Int16 = IntegerFormat<Int16Codes, VnniDots>;
  using Int8 = IntegerFormat<ByteCodes<VnniDots::kOffset>, VnniDots>;
  using Int4 = Widening<IntegerFormat<NibbleCodes<VnniDots::kOffset>, VnniDots>, Int8>;

  static int64_t multiply_only(Format format, int64_t rounds) {
    if (format == Format::int16)
      return 2 * repeat<Ints>(rounds, [](Ints x, Ints y) { return avxvnni::dot_shorts(x, y, y); });
    return 4 * repeat<Ints>(rounds, [](Ints x, Ints y) { return avxvnni::dot_bytes(x, y, y); });
  }
};

}  // namespace prefold::PREFOLD_ISA
