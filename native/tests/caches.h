// A cache that the tests can write through the kernel and read directly.
#pragma once

#include "tests/harness.h"

namespace prefold::tests {

class OwnedCache {
 public:
  OwnedCache(int slots, int heads, int head_size, bool half) : view{nullptr, half, heads, head_size} {
    const size_t whole_blocks = (slots + kBlockSlots - 1) / kBlockSlots * kBlockSlots;
    memory_.resize(whole_blocks * heads * 2 * view.width() * (half ? sizeof(Half) : sizeof(float)));
    view.data = memory_.data();
  }

  OwnedCache(const OwnedCache&) = delete;

  double key(int slot, int head, int d) const {
    return cell(slot, head, d * kBlockSlots + slot % kBlockSlots);
  }
  double value(int slot, int head, int d) const {
    return cell(slot, head, (kBlockSlots + slot % kBlockSlots) * view.width() + d);
  }
  double rounded(double x) const { return view.half ? round_to_half(x) : x; }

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
    if (!view.half) return view.keys<float>(slot / kBlockSlots, head)[index];
    const int bits = view.keys<Half>(slot / kBlockSlots, head)[index].bits;
    const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    const double sign = bits >> 15 ? -1 : 1;
    if (exponent == 31) return mantissa ? kNaN : sign * kInfinity;
    return sign * (exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24));
  }

  std::vector<std::byte> memory_;
};

}  // namespace prefold::tests
