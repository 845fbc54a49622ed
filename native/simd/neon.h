// The vector layer for ARM processors with NEON and dot products. plain.h says what each operation means.
#pragma once

#include <arm_neon.h>

#define PREFOLD_LANES 4
#include "simd/types.h"

namespace prefold::neon {

// 32 registers: 20 sums, 4 of weights and 5 of inputs. Apple's four units of latency 4 need 16 sums in
// flight.
constexpr int kTileRows = 5, kTileVectors = 4;
constexpr int kIntegerTileRows = 5;
constexpr int kAttentionRows = 4, kAttentionVectors = 4;
constexpr int kByteOffset = 0;
constexpr bool kHasShortSums = false;

PREFOLD_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PREFOLD_INLINE Floats load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
PREFOLD_INLINE void store(Half* to, Floats x) { write(to, vcvt_f16_f32(x)); }

// From the general `load_integers`, GCC makes a move for each lane.
PREFOLD_INLINE Ints load_integers(const int16_t* from) { return vmovl_s16(read<int16x4_t>(from)); }
PREFOLD_INLINE Ints load_integers(const uint16_t* from) {
  return as<Ints>(vmovl_u16(read<uint16x4_t>(from)));
}
PREFOLD_INLINE Ints load_integers(const int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(read<uint32_t>(from))))));
}
PREFOLD_INLINE Ints load_integers(const uint8_t* from) {
  return as<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(as<uint8x8_t>(vdup_n_u32(read<uint32_t>(from)))))));
}

PREFOLD_INLINE Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  const auto w = as<int16x8_t>(weights), x = as<int16x8_t>(inputs);
  return sums + vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x));
}

PREFOLD_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return vdotq_s32(sums, as<int8x16_t>(weights), as<int8x16_t>(inputs));
}

// The compiler would copy the inputs to every lane first, on a unit that could be multiplying.
PREFOLD_INLINE Ints dot_same_bytes(Ints sums, Ints weights, int32_t inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(as<float>(inputs)));
  return sums;
}

PREFOLD_INLINE Ints dot_small(Ints sums, Ints weights, Ints inputs) {
  return dot_bytes(sums, weights, inputs);
}
PREFOLD_INLINE Ints widen_small(Ints sums) { return sums; }

template <class Vector>
PREFOLD_INLINE void keep_in_order(Vector& sums) {
  asm volatile("" : "+w"(sums));
}

PREFOLD_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  return as<Ints>(vqtbl1q_u8(vld1q_u8(table), as<uint8x16_t>(nibbles)));
}

}  // namespace prefold::neon
