// Copies KV cache slots to and from plain rows, which hold a token's key heads and then its value heads.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>

#include "kernels.h"

namespace prefold {

// From the rows if they are const, and else to them.
template <class T, class Byte>
void copy_rows_of(const LayerCache& cache, std::span<const int32_t> slots, Rows<Byte> rows) {
  const auto copy = [](T* cached, Byte* row, size_t count) {
    if constexpr (std::is_const_v<Byte>) {
      std::memcpy(cached, row, count * sizeof(T));
    } else {
      std::memcpy(row, cached, count * sizeof(T));
    }
  };
  const int width = cache.width();
  for (int token = 0; token < rows.count; ++token) {
    const int offset = slots[token] % kBlockSlots;
    for (int head = 0; head < cache.heads; ++head) {
      T* block = cache.keys<T>(slots[token] / kBlockSlots, head);
      Byte* key = rows[token] + sizeof(T) * head * width;
      for (int d = 0; d < width; ++d) copy(block + d * kBlockSlots + offset, key + sizeof(T) * d, 1);
      copy(block + (kBlockSlots + offset) * width, key + sizeof(T) * cache.heads * width, width);
    }
  }
}

template <class Byte>
void copy_rows(const LayerCache& cache, std::span<const int32_t> slots, Rows<Byte> rows) {
  cache.half ? copy_rows_of<uint16_t>(cache, slots, rows) : copy_rows_of<uint32_t>(cache, slots, rows);
}

}  // namespace prefold
