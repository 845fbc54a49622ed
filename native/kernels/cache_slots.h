// Where one head of one slot lies in a block of the KV cache, for each type of cache.
#pragma once

#include <cstring>

#include "kernels.h"

namespace prefold {

// The keys come first, as [width][16] so that one vector holds one dimension of many keys. The values follow,
// as [16][width].
template <class T>
struct Slot {
  T* key;  // with a stride of kBlockSlots
  T* value;

  Slot(std::byte* block, int width, int offset)
      : key(reinterpret_cast<T*>(block) + offset),
        value(reinterpret_cast<T*>(block) + (kBlockSlots + offset) * width) {}

  void copy_from(const Slot& other, int width) const {
    for (int d = 0; d < width; ++d) key[d * kBlockSlots] = other.key[d * kBlockSlots];
    std::memmove(value, other.value, width * sizeof(T));
  }
};

// A lane of a vector multiplies two shorts or four bytes, and adds them up. So the keys are [width /
// 2][16][2] and the values [16 / 4][width][4]. Between them lie 16 scales of keys, and 16 of values.
struct IntegerSlot {
  int16_t* key;  // an even dimension d is at d * kBlockSlots, and the next follows it
  float *key_scale, *value_scale;
  int8_t* value;  // with a stride of 4

  IntegerSlot(std::byte* block, ptrdiff_t width, int offset = 0) {
    float* scales = reinterpret_cast<float*>(block + kBlockSlots * width * sizeof(int16_t));
    key = reinterpret_cast<int16_t*>(block) + 2 * offset;
    key_scale = scales + offset;
    value_scale = scales + kBlockSlots + offset;
    value = reinterpret_cast<int8_t*>(scales + 2 * kBlockSlots) + offset / 4 * 4 * width + offset % 4;
  }

  void copy_from(const IntegerSlot& other, int width) const {
    for (int d = 0; d < width; d += 2)
      std::memmove(key + d * kBlockSlots, other.key + d * kBlockSlots, 2 * sizeof(int16_t));
    for (int d = 0; d < width; ++d) value[4 * d] = other.value[4 * d];
    *key_scale = *other.key_scale;
    *value_scale = *other.value_scale;
  }
};

template <class AnySlot>
AnySlot slot_of(const LayerCache& cache, int slot, int head) {
  return {cache.block(slot / kBlockSlots, head), cache.width(), slot % kBlockSlots};
}

// Calls `body.operator()<S>()`, where S is the cache's kind of slot.
template <class Body>
void with_slots(const LayerCache& cache, const Body& body) {
  switch (cache.type) {
    case CacheType::float32:
      return body.template operator()<Slot<float>>();
    case CacheType::float16:
      return body.template operator()<Slot<Half>>();
    case CacheType::k16v8:
      return body.template operator()<IntegerSlot>();
  }
}

}  // namespace prefold
