// A cache that the tests can write through the kernel and read directly.
#pragma once

#include "kernels/cache_slots.h"
#include "tests/harness.h"

namespace prefold::tests {

using enum CacheType;

inline const char* name_of(CacheType type) {
  return type == float32 ? "float32" : type == float16 ? "float16" : "k16v8";
}

class OwnedCache {
 public:
  OwnedCache(int slots, int heads, int head_size, CacheType type) : view{nullptr, type, heads, head_size} {
    const size_t whole_blocks = (slots + kBlockSlots - 1) / kBlockSlots * kBlockSlots;
    memory_.resize(whole_blocks * heads * view.head_bytes());
    view.data = memory_.data();
  }

  OwnedCache(const OwnedCache&) = delete;

  double key(int slot, int head, int d) const {
    if (view.type == k16v8) {
      const auto integers = slot_of<IntegerSlot>(view, slot, head);
      return integers.key[d / 2 * 2 * kBlockSlots + d % 2] * double{*integers.key_scale};
    }
    return cell(slot, head, d * kBlockSlots + slot % kBlockSlots);
  }
  double value(int slot, int head, int d) const {
    if (view.type == k16v8) {
      const auto integers = slot_of<IntegerSlot>(view, slot, head);
      return integers.value[4 * d] * double{*integers.value_scale};
    }
    return cell(slot, head, (kBlockSlots + slot % kBlockSlots) * view.width() + d);
  }
  double rounded(double x) const { return view.type == float16 ? round_to_half(x) : x; }

  // Stores rows of one query head, keys and values, without rotating them.
  void store(Test& test, Table qkv, const std::vector<int32_t>& slots) const {
    Table no_turn(1, view.head_size);
    no_turn.fill([&](int, int d) { return d < view.head_size / 2; });
    const Rows<const float> angles{no_turn[0], qkv.count, view.head_size, 0};
    test.kernels.write_cache(test.pool, {qkv.out(), angles, {}, {}, slots.data(), {}, {}}, view);
  }

  LayerCache view;

 private:
  double cell(int slot, int head, int index) const {
    const std::byte* block = view.block(slot / kBlockSlots, head);
    if (view.type == float32) return reinterpret_cast<const float*>(block)[index];
    const int bits = reinterpret_cast<const Half*>(block)[index].bits;
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const double sign = bits >> 15 ? -1 : 1;
    if (exponent == 31) return mantissa ? kNaN : sign * kInfinity;
    return sign * (exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24));
  }

  std::vector<std::byte> memory_;
};

}  // namespace prefold::tests
