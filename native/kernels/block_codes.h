// How a quantised matrix's codes and scales are stored, as narrow as its checkpoint has them, and read back.
#pragma once

#include "kernels/integer_formats.h"

namespace prefold::PREFOLD_ISA {

// A step is four neighbouring codes of each output, a byte for each in the output's lane. A run is eight
// steps.
constexpr int kStep = 4, kRunSteps = 8, kRun = kStep * kRunSteps;

// A run of codes in planes of 8, 4, 2 or 1 of their bits, so that any width fills whole vectors and a few
// shifts and masks read it. Six bits are a plane of the low four and one of the high two.
template <int kBits, bool kLooksUp = false>
struct Run {
  uint32_t words[kBits][kPanel];

  // Calls body(word, place in the word's bytes, place in the code, mask of the code's bits) for each plane.
  template <int kLow = 0, class Body>
  static PREFOLD_INLINE void for_planes(int step, const Body& body) {
    constexpr int kWidth = std::bit_floor(unsigned{kBits - kLow});
    body(kLow + step * kWidth / 8, step * kWidth % 8, kLow, each_byte((1u << kWidth) - 1) << kLow);
    if constexpr (kLow + kWidth < kBits) for_planes<kLow + kWidth>(step, body);
  }

  // The run must start as zeros.
  PREFOLD_INLINE void put(int step, int vector, Bits codes) {
    for_planes(step, [&](int word, int place, int low, uint32_t mask) {
      uint32_t* to = words[word] + vector * kLanes;
      write(to, read<Bits>(to) | (codes & mask) >> low << place);
    });
  }

  PREFOLD_INLINE Ints get(int step, int vector, const uint8_t* table) const {
    Bits codes{};
    for_planes(step, [&](int word, int place, int low, uint32_t mask) {
      const auto bits = read<Bits>(words[word] + vector * kLanes);
      codes |= (place > low ? bits >> (place - low) : bits << (low - place)) & mask;
    });
    return kLooksUp ? look_up(table, as<Ints>(codes)) : as<Ints>(codes);
  }
};

using ByteRun = Run<8>;

// No checkpoint has codes of 1 or 7 bits, so those take a bit more.
constexpr int stored_bits(int bits) { return bits == 1 || bits == 7 ? bits + 1 : bits; }

template <class Body>
PREFOLD_INLINE void with_run(const Levels& levels, const Body& body) {
  if (levels.kind == Levels::table) return body(std::type_identity<Run<4, true>>{});
  with_constant<8>(stored_bits(levels.bits),
                   [&](auto bits) { body(std::type_identity<Run<stored_bits(bits())>>{}); });
}

// Of the low byte of each lane. Below the smallest normal number, the line of subnormals is the lower one.
PREFOLD_INLINE Floats from_e4m3(Bits bytes) {
  const auto normal = as<Floats>((bytes << 20 & 0x07f00000) + (120u << 23));
  return as<Floats>(as<Bits>(min(normal, fma(normal, splat(2.f), splat(-0x1p-6f)))) | bytes >> 7 << 31);
}

template <Number kType>
PREFOLD_INLINE Floats load_numbers(const std::byte* from) {
  const auto integers = [&]<class T>(T) { return load_integers(reinterpret_cast<const T*>(from)); };
  if constexpr (kType == Number::none) {
    return splat(1.f);
  } else if constexpr (kType == Number::float32) {
    return read<Floats>(from);
  } else if constexpr (kType == Number::float16) {
    return load(reinterpret_cast<const Half*>(from));
  } else if constexpr (kType == Number::bfloat16) {
    return as<Floats>(as<Bits>(integers(uint16_t{})) << 16);
  } else if constexpr (kType == Number::e4m3) {
    const auto bytes = as<Bits>(integers(uint8_t{}));
    return (bytes & 127) == 127 ? splat(std::numeric_limits<float>::quiet_NaN()) : from_e4m3(bytes);
  } else if constexpr (kType == Number::e8m0) {
    return max(as<Floats>(integers(uint8_t{}) << 23), splat(0x1p-127f));
  } else if constexpr (kType == Number::int16) {
    return __builtin_convertvector(integers(int16_t{}), Floats);
  } else if constexpr (kType == Number::int8) {
    return __builtin_convertvector(integers(int8_t{}), Floats);
  } else {
    return __builtin_convertvector(integers(uint8_t{}), Floats);
  }
}

// Calls body with a function that loads a vector of the type's numbers, by their index.
template <class Body>
PREFOLD_INLINE void with_numbers(Number type, const std::byte* start, const Body& body) {
  with_constant<static_cast<int>(Number::uint8) + 1>(static_cast<int>(type) + 1, [&](auto number) {
    constexpr auto kType = static_cast<Number>(number() - 1);
    body([start](int index) { return load_numbers<kType>(start + index * size_of(kType)); });
  });
}

}  // namespace prefold::PREFOLD_ISA
