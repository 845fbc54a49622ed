// The vector layer for x86 processors with AVX2. plain.h says what each operation means.
#pragma once

#include <immintrin.h>

#define PREFOLD_LANES 8
#include "simd/types.h"

namespace prefold::avx2 {

// 16 registers: 12 sums, 2 of weights and 1 of input. Two units of latency 4 need at least 8 sums in flight.
constexpr int kTileRows = 6, kTileVectors = 2;
// The byte product needs the weights' magnitudes and two temporaries as well.
constexpr int kIntegerTileRows = 4;
constexpr int kAttentionRows = 6, kAttentionVectors = 2;
constexpr int kByteOffset = 0;
constexpr bool kHasShortSums = true;

PREFOLD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PREFOLD_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
PREFOLD_INLINE void store(Half* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

PREFOLD_INLINE Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  return sums + as<Ints>(_mm256_madd_epi16(as<__m256i>(weights), as<__m256i>(inputs)));
}

// The multiply wants one side unsigned and saturates pairs at 32767. Moving the weights' signs to the inputs
// keeps a pair within 2 * 127 * 127; offsetting the weights by 128 would not.
PREFOLD_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  const auto w = as<__m256i>(weights);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(as<__m256i>(inputs), w));
  return sums + as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// Half the operations of `dot_bytes`.
PREFOLD_INLINE Ints dot_small(Ints sums, Ints weights, Ints inputs) {
  const __m256i pairs = _mm256_maddubs_epi16(as<__m256i>(weights), as<__m256i>(inputs));
  return as<Ints>(_mm256_add_epi16(as<__m256i>(sums), pairs));
}

PREFOLD_INLINE Ints widen_small(Ints sums) {
  return as<Ints>(_mm256_madd_epi16(as<__m256i>(sums), _mm256_set1_epi16(1)));
}

template <class Vector>
PREFOLD_INLINE void keep_in_order(Vector& sums) {
  Vector copy = sums;  // GCC leaves an array in memory if an operand is part of it
  asm volatile("" : "+x"(copy));
  sums = copy;
}

PREFOLD_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  return as<Ints>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), as<__m256i>(nibbles)));
}

}  // namespace prefold::avx2
