// The vector layer for x86 processors with AVX-512 and VNNI. plain.h says what each operation means.
#pragma once

#ifdef PREFOLD_EMULATE_AVX512
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#else
#include <immintrin.h>
#endif

#define PREFOLD_LANES 16
#include "simd/types.h"

namespace prefold::avx512 {

// 32 registers: 24 sums, 4 of weights and 1 of input. Of such tiles this one makes the fewest loads.
constexpr int kTileRows = 6, kTileVectors = 4;
constexpr int kIntegerTileRows = 6;
constexpr int kAttentionRows = 6, kAttentionVectors = 4;
// VNNI wants one side unsigned.
constexpr int kByteOffset = 128;
constexpr bool kHasShortSums = false;

PREFOLD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef PREFOLD_EMULATE_AVX512
// SIMDe 0.7 lacks these two conversions, so each is done in halves.
PREFOLD_INLINE Floats load(const Half* from) {
  const __m256 halves[] = {_mm256_cvtph_ps(read<__m128i>(from)), _mm256_cvtph_ps(read<__m128i>(from + 8))};
  return read<Floats>(halves);
}
PREFOLD_INLINE void store(Half* to, Floats x) {
  for (int lane = 0; lane < kLanes; lane += 8) {
    const auto half = read<__m256>(reinterpret_cast<const float*>(&x) + lane);
    write(to + lane, _mm256_cvtps_ph(half, _MM_FROUND_TO_NEAREST_INT));
  }
}
#else
// The masked forms compile to the plain instructions, without GCC 12's false warning about the unmasked ones.
PREFOLD_INLINE Floats load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
PREFOLD_INLINE void store(Half* to, Floats x) {
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
#endif

PREFOLD_INLINE Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(weights), as<__m512i>(inputs)));
}

PREFOLD_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(weights), as<__m512i>(inputs)));
}

PREFOLD_INLINE Ints dot_small(Ints sums, Ints weights, Ints inputs) {
  return dot_bytes(sums, weights, inputs);
}
PREFOLD_INLINE Ints widen_small(Ints sums) { return sums; }

template <class Vector>
PREFOLD_INLINE void keep_in_order([[maybe_unused]] Vector& sums) {
#ifndef PREFOLD_EMULATE_AVX512
  asm volatile("" : "+v"(sums));
#endif
}

PREFOLD_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  const __m512i tables = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(table));
  return as<Ints>(_mm512_shuffle_epi8(tables, as<__m512i>(nibbles)));
}

}  // namespace prefold::avx512
