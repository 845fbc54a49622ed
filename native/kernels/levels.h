// Finds which kind of levels a quantised matrix has, and so how its codes become numbers.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels.h"

namespace prefold {

// The 8-bit float with four bits of exponent. Its two NaNs stand for 0.
inline float e4m3_level(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  if ((code & 127) == 127) return 0;
  const auto size = static_cast<float>(std::ldexp(mantissa + (exponent ? 8 : 0), std::max(exponent, 1) - 10));
  return code & 128 ? -size : size;
}

// Empty for levels that no kernel reads.
inline std::optional<Levels> levels_of(std::span<const float> levels) {
  if (levels.size() < 2 || levels.size() > 256 || !std::has_single_bit(levels.size())) return {};
  const int count = static_cast<int>(levels.size()), bits = std::countr_zero(levels.size());
  const auto all = [&](const auto& holds) {
    for (int code = 0; code < count; ++code) {
      if (!holds(code, levels[code])) return false;
    }
    return true;
  };
  const auto is_whole = [](float x, float low, float high) {
    return x >= low && x <= high && x == std::floor(x);
  };

  if (is_whole(levels[0], -256, 256) && all([&](int code, float x) { return x == levels[0] + code; }))
    return Levels{Levels::integers, bits, -static_cast<int>(levels[0])};
  if (bits == 8 && all([](int code, float x) { return x == e4m3_level(code); }))
    return Levels{Levels::e4m3, bits};
  for (float unit = 1; bits == 4 && unit > 0x1p-8f; unit /= 2) {
    if (!all([&](int, float x) { return is_whole(x / unit, -128, 127); })) continue;
    Levels table{Levels::table, bits, 0, {}, unit};
    for (int code = 0; code < count; ++code) table.entries[code] = static_cast<int8_t>(levels[code] / unit);
    return table;
  }
  return {};
}

}  // namespace prefold
