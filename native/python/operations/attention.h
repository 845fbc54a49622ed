// RoPE, the KV cache and attention over it.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cache_rows.h"
#include "python/attention_arguments.h"
#include "python/device.h"
#include "python/latent_arguments.h"

namespace prefold::operations {

inline py::array angles(Device& device, const py::array& positions, const py::array& frequencies,
                        float scale) {
  const auto at = span_of<int32_t>(positions, "positions");
  const auto rates = span_of<float>(frequencies, "frequencies");
  const py::array result =
      device.activations(static_cast<int>(at.size()), 2 * static_cast<int>(rates.size()));
  const auto out = rows_of<float>(result, "angles");
  device.run("angles", [&] {
    device.pool.run(out.count, [&](int token, int) {
      for (size_t i = 0; i < rates.size(); ++i) {
        const float angle = static_cast<float>(at[token]) * rates[i];  // rounded, as transformers rounds it
        out[token][i] = std::cos(angle) * scale;
        out[token][rates.size() + i] = std::sin(angle) * scale;
      }
    });
  });
  return result;
}

inline void interleave(const Device& device, const OwnedCache& cache) { device.interleave(cache.memory); }

// Left to `write_cache`, every thread would wait on the one that faults in a layer's next huge page.
inline void touch(Device& device, const std::vector<OwnedCache*>& caches, int end_slot) {
  std::for_each(caches.begin(), caches.end(), require_blocks);
  device.run("touch", [&] {
    device.pool.run(static_cast<int>(caches.size()), [&](int layer, int) { caches[layer]->touch(end_slot); });
  });
}

template <class Byte>
void copy_rows(Device& device, const std::vector<OwnedCache*>& caches, const py::array& slots,
               const std::vector<py::array>& rows) {
  require(caches.size() == rows.size(), "rows", "must have an array for each cache");
  const auto places = span_of<int32_t>(slots, "slots");
  std::vector<Rows<Byte>> layers;
  for (const OwnedCache* cache : caches) {
    require_blocks(cache);
    const auto& layer = layers.emplace_back(rows_of<Byte>(rows[layers.size()], "rows"));
    require(layer.count == std::ssize(places) && layer.width == cache->heads * cache->head_bytes(), "rows",
            "must be [slots, slot bytes]");
    require_within(places, 0, cache->slots, "slots");
  }
  device.run("copy_rows", [&] {
    device.pool.run(static_cast<int>(caches.size()),
                    [&](int layer, int) { prefold::copy_rows(*caches[layer], places, layers[layer]); });
  });
}

inline void write_cache(Device& device, OwnedCache& cache, const py::array& qkv, const py::array& angles,
                        const py::array& slots, const py::array& copy_from, const py::array& copy_to,
                        const OwnedNorm* query_norm, const OwnedNorm* key_norm, const OwnedNorm* value_norm) {
  CacheWrite write = cache_write_of(cache, rows_of<float>(qkv, "qkv"), angles, slots, copy_from, copy_to);
  set_norms(write, cache, query_norm, key_norm, value_norm);
  device.run("write_cache", [&] { device.kernels.write_cache(device.pool, write, cache); });
}

inline void rotate(Device& device, const py::array& heads, int head_size, const py::array& angles,
                   const OwnedNorm* norm) {
  const auto rows = rows_of<float>(heads, "heads");
  require(head_size > 0 && rows.width % head_size == 0, "heads", "must hold whole heads");
  const auto table = angles_for(angles, rows.count, head_size);
  const Norm scale = view(norm, head_size);
  device.run("write_cache", [&] { device.kernels.rotate(device.pool, rows, head_size, scale, table); });
}

inline void write_latent(Device& device, py::handle latent, py::handle rotary, py::handle cache,
                         py::handle slots) {
  const LatentArguments arguments(buffer_in(latent, "latent"), buffer_in(rotary, "rotary"),
                                  buffer_in(cache, "cache"), buffer_in(slots, "slots"));
  device.run("write_cache", [&] { prefold::write_latent(device.pool, arguments.write); });
}

// In MLA all heads read the same rows. In groups, they spread over the threads and their scores stay small.
inline int latent_head_groups(int heads) {
  constexpr int kMostHeads = 32;
  int groups = 1;
  while (heads % groups || heads / groups > kMostHeads) ++groups;
  return groups;
}

inline py::array attend(Device& device, const OwnedCache& cache, const py::array& queries,
                        const py::array& positions, const py::array& table_starts, const py::array& pages,
                        int page_size, const std::optional<py::array>& first_keys, float scale,
                        bool share_prefixes, float soft_cap, const std::optional<py::array>& sinks) {
  const auto rows = rows_of<const float>(queries, "queries");
  Attention attention = attention_of(
      cache, rows, {positions, table_starts, pages, page_size, first_keys, scale, share_prefixes, soft_cap});
  const int heads = rows.width / cache.head_size;
  const auto sink_scores = sinks ? span_of<float>(*sinks, "sinks") : std::span<const float>();
  require(!sinks || std::ssize(sink_scores) == heads, "sinks", "must have one entry for each query head");
  attention.sinks = sink_scores.data();
  const py::array result = device.activations(rows.count, heads * cache.value_size());
  const auto out = rows_of<float>(result, "out");
  LayerCache shape = cache;
  if (cache.latent) shape.heads = latent_head_groups(heads);
  device.run("attend", [&] { device.kernels.attend(device.pool, attention, shape, out); });
  return result;
}

}  // namespace prefold::operations
