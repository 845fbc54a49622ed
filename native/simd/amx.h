// AMX's eight tile registers. Each is 16 rows, and a row is a vector of avx512.h.
#pragma once

#include <cstdlib>

#include "simd/models.h"

namespace prefold::PREFOLD_ISA::amx {

constexpr int kRegisters = 8, kRegisterRows = 16;

#ifdef PREFOLD_MODEL_EXTENSIONS

inline thread_local bool is_configured = false;

inline Ints* model_rows(int tile) {
  static thread_local Ints registers[kRegisters][kRegisterRows];
  if (!is_configured) std::abort();
  return registers[tile];
}

inline void configure() { is_configured = true; }

template <int kTile>
void zero() {
  std::fill_n(model_rows(kTile), kRegisterRows, Ints{});
}

template <int kTile>
void load(const void* from, ptrdiff_t stride) {
  for (int r = 0; r < kRegisterRows; ++r)
    model_rows(kTile)[r] = read<Ints>(static_cast<const char*>(from) + r * stride);
}

template <int kTile>
void store(void* to, ptrdiff_t stride) {
  for (int r = 0; r < kRegisterRows; ++r) write(static_cast<char*>(to) + r * stride, model_rows(kTile)[r]);
}

template <int kSums, int kInputs, int kWeights>
void multiply() {
  Ints *sums = model_rows(kSums), *inputs = model_rows(kInputs), *weights = model_rows(kWeights);
  for (int r = 0; r < kRegisterRows; ++r) {
    for (int step = 0; step < kRegisterRows; ++step)
      sums[r] = model_dots<int8_t, uint8_t>(sums[r], splat(int32_t{inputs[r][step]}), weights[step]);
  }
}

#else

// The registers' shapes belong to the thread, and another library may have changed them. Looking is much
// quicker than setting.
PREFOLD_INLINE void configure() {
  struct alignas(64) Shapes {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kWanted{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  Shapes present;
  asm volatile("sttilecfg %0" : "=m"(present));
  if (std::memcmp(&present, &kWanted, sizeof present)) asm volatile("ldtilecfg %0" : : "m"(kWanted));
}

template <int kTile>
PREFOLD_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
PREFOLD_INLINE void load(const void* from, ptrdiff_t stride) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
}

template <int kTile>
PREFOLD_INLINE void store(void* to, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
}

// A row of inputs is 64 signed bytes. A row of weights is four unsigned bytes for each of 16 columns.
template <int kSums, int kInputs, int kWeights>
PREFOLD_INLINE void multiply() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
}

#endif

}  // namespace prefold::PREFOLD_ISA::amx
