// Asks the processor and the operating system which instructions may be used.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace prefold::processor {

#if defined(__x86_64__)

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

inline bool has_avx512() {
#ifdef PREFOLD_EMULATE_AVX512
  return true;
#else
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
}

#ifdef PREFOLD_MODEL_EXTENSIONS

inline bool has_avxvnni() { return true; }
inline bool has_amx() { return true; }

#else

// It uses the registers of AVX2, so it needs nothing more of the system.
inline bool has_avxvnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

// The system must save the tile registers, and Linux does so only for a process that asks.
inline bool has_amx() {
#if defined(__linux__)
  constexpr unsigned kTileAndInt8 = 3 << 24, kTileStates = 3 << 17;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & kTileAndInt8) != kTileAndInt8) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax & kTileStates) == kTileStates && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#endif

#elif defined(__aarch64__) && defined(__linux__)

inline bool has_neon() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

inline bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }  // older headers lack HWCAP2_I8MM

// Arm's own cores start an I8MM product as often as a dot product, which does half the work. Apple's and
// Qualcomm's first start it half as often. Microsoft's Cobalt is Arm's core under another maker's number.
inline bool gains_from_i8mm() {
  if (!(getauxval(AT_HWCAP) & HWCAP_CPUID)) return false;
  uint64_t identity;
  asm volatile("mrs %0, midr_el1" : "=r"(identity));
  const auto maker = identity >> 24 & 0xff;
  return maker == 0x41 || maker == 0x6d;
}

#elif defined(__aarch64__) && defined(__APPLE__)

inline bool has_neon() { return true; }

inline bool has_i8mm() {
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, nullptr, 0) == 0 && has;
}

inline bool gains_from_i8mm() { return false; }

#else

inline bool has_neon() { return false; }
inline bool has_i8mm() { return false; }
inline bool gains_from_i8mm() { return false; }

#endif

}  // namespace prefold::processor
