// Copies KV cache slots to and from plain rows, which hold a token's key heads and then its value heads.
// A head of integers is followed by its scale.
#pragma once

#include <span>
#include <type_traits>

#include "kernels/cache_slots.h"

namespace prefold {

// Copies from the row if it is const, and else to it, and moves on.
template <class T, class Byte>
void copy_next(Byte*& row, T* cached, size_t count = 1) {
  if constexpr (std::is_const_v<Byte>) {
    std::memcpy(cached, row, count * sizeof(T));
  } else {
    std::memcpy(row, cached, count * sizeof(T));
  }
  row += count * sizeof(T);
}

template <class T, class Byte>
void copy_key(Byte*& row, const Slot<T>& slot, int width) {
  for (int d = 0; d < width; ++d) copy_next(row, slot.key + d * kBlockSlots);
}

template <class T, class Byte>
void copy_value(Byte*& row, const Slot<T>& slot, int width) {
  copy_next(row, slot.value, width);
}

template <class Byte>
void copy_key(Byte*& row, const IntegerSlot& slot, int width) {
  for (int d = 0; d < width; d += 2) copy_next(row, slot.key + d * kBlockSlots, 2);
  copy_next(row, slot.key_scale);
}

template <class Byte>
void copy_value(Byte*& row, const IntegerSlot& slot, int width) {
  for (int d = 0; d < width; ++d) copy_next(row, slot.value + 4 * d);
  copy_next(row, slot.value_scale);
}

template <class Byte>
void copy_rows(const LayerCache& cache, std::span<const int32_t> slots, Rows<Byte> rows) {
  with_slots(cache, [&]<class S>() {
    for (int token = 0; token < rows.count; ++token) {
      Byte* row = rows[token];
      for (int head = 0; head < cache.heads; ++head)
        copy_key(row, slot_of<S>(cache, slots[token], head), cache.width());
      for (int head = 0; head < cache.heads; ++head)
        copy_value(row, slot_of<S>(cache, slots[token], head), cache.width());
    }
  });
}

}  // namespace prefold
