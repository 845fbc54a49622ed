// QK norm, RoPE and the write to the KV cache, in one pass over a step's tokens.
#pragma once

#include "kernels/cache_rounding.h"
#include "kernels/cache_slots.h"

namespace prefold::PREFOLD_ISA {

inline void normalise_head(float* head, int size, Norm norm) {
  if (!norm.weight) return;
  const float scale = inverse_rms(head, size, norm.epsilon);
  for (int d = 0; d < size; ++d) head[d] = head[d] * scale * norm.weight[d];
}

// The norm covers the whole head, and RoPE its first `rotated` dimensions.
inline void rotate_head(float* head, int size, Norm norm, const float* angles, int rotated) {
  normalise_head(head, size, norm);
  const int half = rotated / 2;
  for (int d = 0; d < half; d += kLanes) {
    const auto part = [&](const float* from) { return load_some(from + d, half - d, 0); };
    const Floats a = part(head), b = part(head + half), cosine = part(angles), sine = part(angles + half);
    store_some(head + d, half - d, a * cosine - b * sine);
    store_some(head + half + d, half - d, b * cosine + a * sine);
  }
}

// The tokens of a block share cache lines, so a task takes as many unless that would leave threads idle.
template <class Body>
void for_each_token(ThreadPool& pool, int tokens, const Body& body) {
  const int share = std::clamp(tokens / pool.size(), 1, kBlockSlots);
  pool.run(ceil_div(tokens, share), [&](int task, int) {
    for (int token = task * share; token < std::min((task + 1) * share, tokens); ++token) body(token);
  });
}

inline void rotate(ThreadPool& pool, Rows<float> heads, int size, Norm norm, Rows<const float> angles) {
  for_each_token(pool, heads.count, [&](int token) {
    for (int first = 0; first < heads.width; first += size)
      rotate_head(heads[token] + first, size, norm, angles[token], angles.width);
  });
}

template <class T>
void store_head(const float* key, const float* value, int size, const Slot<T>& slot) {
  for (int d = 0; d < size; d += kLanes) {
    T narrow[kLanes];
    store(narrow, load_some(key + d, size - d, 0));
    for (int lane = 0; lane < kLanes; ++lane) slot.key[(d + lane) * kBlockSlots] = narrow[lane];
    store(slot.value + d, load_some(value + d, size - d, 0));
  }
}

inline void store_head(const float* key, const float* value, int size, const IntegerSlot& slot) {
  *slot.key_scale = round_by_length<2 * kBlockSlots>(key, size, slot.key);
  *slot.value_scale = round_by_peak<4>(value, size, slot.value);
}

template <class S>
void write_cache(ThreadPool& pool, const CacheWrite& write, const LayerCache& cache) {
  const int size = cache.head_size, query_heads = write.qkv.width / size - 2 * cache.heads;
  for_each_token(pool, write.qkv.count, [&](int token) {
    float* queries = write.qkv[token];
    for (int head = 0; head < query_heads; ++head) {
      rotate_head(queries + head * size, size, write.query_norm, write.angles[token], write.angles.width);
    }
    for (int head = 0; head < cache.heads; ++head) {
      float *key = queries + (query_heads + head) * size, *value = key + cache.heads * size;
      rotate_head(key, size, write.key_norm, write.angles[token], write.angles.width);
      normalise_head(value, size, write.value_norm);
      if (write.slots[token] < 0) continue;
      store_head(key, value, size, slot_of<S>(cache, write.slots[token], head));
    }
  });

  // After the writes, because a row may start from tokens that another computes in this very step.
  if (write.copy_from.empty()) return;
  pool.run(cache.heads, [&](int head, int) {
    for (size_t i = 0; i < write.copy_from.size(); ++i) {
      slot_of<S>(cache, write.copy_to[i], head)
          .copy_from(slot_of<S>(cache, write.copy_from[i], head), cache.width());
    }
  });
}

}  // namespace prefold::PREFOLD_ISA
