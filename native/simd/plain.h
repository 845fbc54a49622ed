// No intrinsics: runs on any little-endian processor, and says what each operation of the vector layer means.
#pragma once

#include <array>

#define PREFOLD_LANES 4
#include "simd/types.h"

namespace prefold::plain {

constexpr int kTileRows = 4, kTileVectors = 2;
constexpr int kIntegerTileRows = 4;
constexpr int kAttentionRows = 4, kAttentionVectors = 2;
// What is added to a byte weight when it is stored.
constexpr int kByteOffset = 0;
// Whether `dot_small` differs from `dot_bytes`.
constexpr bool kHasShortSums = false;

PREFOLD_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

PREFOLD_INLINE Floats load(const Half* from) {
  const Bits half = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = as<Bits>(__builtin_convertvector(as<Ints>(magnitude), Floats) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return as<Floats>((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
PREFOLD_INLINE void store(Half* to, Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto bits = as<uint32_t>(float{x[lane]});
    const uint32_t magnitude = bits & 0x7fffffff;
    uint32_t half;
    if (magnitude >= as<uint32_t>(65536.f)) {
      half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (magnitude < as<uint32_t>(0x1p-14f)) {
      half = as<uint32_t>(as<float>(magnitude) + 0.5f) - as<uint32_t>(0.5f);
    } else {
      half = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    to[lane].bits = static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
  }
}

// Adds to each lane the dot product of the narrow integers that it holds in `weights` and in `inputs`.
template <int kBits>
PREFOLD_INLINE Ints dot_parts(Ints sums, Ints weights, Ints inputs) {
  const auto part = [](Ints x, int shift) { return as<Ints>(as<Bits>(x) << shift) >> (32 - kBits); };
  PREFOLD_UNROLL
  for (int shift = 0; shift < 32; shift += kBits) sums += part(weights, shift) * part(inputs, shift);
  return sums;
}

PREFOLD_INLINE Ints dot_shorts(Ints sums, Ints weights, Ints inputs) {
  return dot_parts<16>(sums, weights, inputs);
}
PREFOLD_INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
  return dot_parts<8>(sums, weights, inputs);
}

// As `dot_bytes`, for weights from 0 to 127 with no offset. The sums may be held as two halves of 16 bits,
// which wrap: one of a lane's first two products, and one of its last two. `widen_small` adds the halves.
// Where `kHasShortSums`, weights may reach 255 if the sizes of each pair of inputs add up to at most 128.
PREFOLD_INLINE Ints dot_small(Ints sums, Ints weights, Ints inputs) {
  return dot_bytes(sums, weights, inputs);
}
PREFOLD_INLINE Ints widen_small(Ints sums) { return sums; }

// Stops the compiler from regrouping or putting off a run of additions to these sums, which would spill
// registers.
template <class Vector>
PREFOLD_INLINE void keep_in_order(Vector&) {}

// Replaces each byte, which is below 16, by that entry of the table.
PREFOLD_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  auto bytes = as<std::array<uint8_t, sizeof(Ints)>>(nibbles);
  for (auto& byte : bytes) byte = table[byte];
  return as<Ints>(bytes);
}

}  // namespace prefold::plain
