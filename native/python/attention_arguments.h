// Checks the arguments of the cache write and of attention, and turns them into plain views.
#pragma once

#include <cmath>
#include <optional>
#include <tuple>

#include "python/owned.h"

namespace prefold {

// The fields of `Plan` in pipeline/backends/cpu/attention.py.
using AttentionPlan =
    std::tuple<py::array, py::array, py::array, int, std::optional<py::array>, float, bool, float>;

inline Rows<const float> angles_for(const py::array& angles, int tokens, int head_size) {
  const auto rows = rows_of<const float>(angles, "angles");
  require(rows.count == tokens && rows.width <= head_size && rows.width % 2 == 0, "angles",
          "must be [tokens, an even number up to the head size]");
  return rows;
}

// Without its norms.
inline CacheWrite cache_write_of(const OwnedCache& cache, Rows<float> qkv, const py::array& angles,
                                 const py::array& slots, const py::array& copy_from,
                                 const py::array& copy_to) {
  require_blocks(&cache);
  const auto targets = span_of<int32_t>(slots, "slots");
  const CacheWrite write{qkv,
                         angles_for(angles, qkv.count, cache.head_size),
                         {},
                         {},
                         targets.data(),
                         span_of<int32_t>(copy_from, "copy_from"),
                         span_of<int32_t>(copy_to, "copy_to")};
  require(write.qkv.width % cache.head_size == 0 && write.qkv.width / cache.head_size >= 2 * cache.heads,
          "qkv", "must hold whole heads of queries, keys and values");
  require(std::ssize(targets) == write.qkv.count, "slots", "must have one entry for each token");
  require(write.copy_from.size() == write.copy_to.size(), "copy_from", "must be as long as copy_to");
  require_within(targets, INT_MIN, cache.slots, "slots");
  require_within(write.copy_from, 0, cache.slots, "copy_from");
  require_within(write.copy_to, 0, cache.slots, "copy_to");
  return write;
}

inline void set_norms(CacheWrite& write, const LayerCache& cache, const OwnedNorm* query,
                      const OwnedNorm* key, const OwnedNorm* value) {
  write.query_norm = view(query, cache.head_size);
  write.key_norm = view(key, cache.head_size);
  write.value_norm = view(value, cache.head_size);
}

// Without its sinks.
inline Attention attention_of(const OwnedCache& cache, Rows<const float> rows, const AttentionPlan& plan) {
  const auto& [positions, table_starts, pages, page_size, first_keys, scale, share_prefixes, soft_cap] = plan;
  const auto at = span_of<int32_t>(positions, "positions"),
             starts = span_of<int32_t>(table_starts, "table_starts");
  const auto tables = span_of<int32_t>(pages, "pages");
  const auto firsts = first_keys ? span_of<int32_t>(*first_keys, "first_keys") : std::span<const int32_t>();
  require(page_size > 0, "page_size", "must be positive");
  require(rows.width > 0 && rows.width % (cache.heads * cache.head_size) == 0, "queries",
          "must hold the same number of heads for each key head");
  require(std::ssize(at) == rows.count && std::ssize(starts) == rows.count &&
              (!first_keys || firsts.size() == at.size()),
          "positions, first_keys and table_starts", "must have one entry for each query");
  require_within(tables, 0, cache.slots / page_size, "pages");
  require_within(at, 0, 1 << 30, "positions");
  for (int i = 0; i < rows.count; ++i) {
    require(starts[i] >= 0 && int64_t{starts[i]} + at[i] / page_size < std::ssize(tables), "a page table",
            "ends before its query's position");
    require(!first_keys || (firsts[i] >= 0 && firsts[i] <= at[i]), "first_keys",
            "must lie from 0 to positions");
  }
  require(soft_cap >= 0 && std::isfinite(soft_cap), "soft_cap", "must be finite and not negative");
  return {rows,      at.data(), firsts.data(),  starts.data(), tables.data(),
          page_size, scale,     share_prefixes, soft_cap};
}

}  // namespace prefold
