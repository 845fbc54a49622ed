// The KV cache write for MLA: joins each token's latent and RoPE key into one row of a paged cache.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace prefold {

// Bytes, since a copy is the same for every number type. Rows may lie at any distance from each other.
struct ByteRows {
  const std::byte* data;
  ptrdiff_t stride;
  size_t size;
};

struct LatentWrite {
  ByteRows latent, rotary;
  std::byte* cache;
  ptrdiff_t block_stride, row_stride;
  int64_t block_size;
  std::span<const int64_t> slots;  // a negative slot is padding
};

// The C library's copy already picks the widest vectors that the processor has.
inline void write_latent(ThreadPool& pool, const LatentWrite& write) {
  constexpr size_t kTaskBytes = 64 << 10;  // less is not worth waking a thread for
  const size_t tokens = write.slots.size(), row_bytes = write.latent.size + write.rotary.size;
  const size_t share = kTaskBytes / std::max<size_t>(row_bytes, 1) + 1;
  pool.run(static_cast<int>((tokens + share - 1) / share), [&](int task, int) {
    for (ptrdiff_t token = task * share, end = std::min((task + 1) * share, tokens); token < end; ++token) {
      const int64_t slot = write.slots[token];
      if (slot < 0) continue;
      std::byte* row = write.cache + slot / write.block_size * write.block_stride +
                       slot % write.block_size * write.row_stride;
      std::memmove(row, write.latent.data + token * write.latent.stride, write.latent.size);
      std::memmove(row + write.latent.size, write.rotary.data + token * write.rotary.stride,
                   write.rotary.size);
    }
  });
}

}  // namespace prefold
