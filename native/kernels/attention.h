// Paged attention in floats, the same for prefill and decode.
#pragma once

#include "kernels/attention_bands.h"
#include "kernels/cache_write.h"

namespace prefold::PREFOLD_ISA {

template <class T>
class FloatAttention : public BandAttention {
 public:
  using BandAttention::BandAttention;

  void run(Rows<float> out) {
    const float factor = attention_.scale * kLog2E;
    std::fill(outputs_, scores_, 0.f);
    for (int row = 0; row < rows_; ++row) {
      const float* from = query(row);
      for (int d = 0; d < width_; d += kLanes)
        store(queries_ + query_offset(rows_, row, d), load_some(from + d, cache_.head_size - d, 0) * factor);
    }
    for_each_tile([&](auto... where) { gather(Part::keys, where...); },
                  [&](const Tile& tile) { score(tile); });
    find_peaks();
    for_each_tile([&](auto... where) { gather(Part::values, where...); },
                  [&](const Tile& tile) { mix(tile); });
    write_outputs(out);
  }

 private:
  enum class Part { keys, values };

  void gather(Part part, int from, std::byte* block, int offset) const {
    const Slot<T> to(block, width_, offset);
    cache_.latent ? spread_row(from, to, part) : to.copy_from(slot_of<Slot<T>>(cache_, from, head_), width_);
  }

  void spread_row(int from, const Slot<T>& to, Part part) const {
    const int size = part == Part::keys ? cache_.head_size : cache_.latent;
    const T* row = static_cast<const T*>(cache_.data) + ptrdiff_t{from} * cache_.head_size;
    if (part == Part::values) {
      std::fill(std::copy_n(row, size, to.value), to.value + value_width_, T{});
    } else {
      for (int d = 0; d < size; ++d) to.key[d * kBlockSlots] = row[d];
      for (int d = size; d < width_; ++d) to.key[d * kBlockSlots] = T{};
    }
  }

  // Covers `count` rows and blocks [first, end) with calls of body(rows, blocks, first, end): the widest
  // tiles first, and then one for the rest.
  template <class Body>
  static PREFOLD_INLINE void with_tiles(int count, int first, int end, const Body& body) {
    with_constant<kAttentionRows>(count, [&](auto rows) {
      constexpr int kMost = tile_blocks(decltype(rows)::value);
      for (int stop; first < end; first = stop) {
        stop = end - first < kMost ? end : end - (end - first) % kMost;
        with_constant<kMost>(stop - first, [&](auto blocks) { body(rows, blocks, first, stop); });
      }
    });
  }

  void score(const Tile& tile) const {
    const auto score_blocks = [&](auto rows, auto blocks, int first, int end) {
      score_tile<rows(), blocks(), T>(queries_ + query_offset(rows_, tile.first_row, 0), rows_, width_,
                                      tile.chunk, tile.next, first, end,
                                      scores(tile.first_row, tile.position), band_.stride());
    };
    with_tiles(tile.rows, tile.any.first / kBlockSlots, ceil_div(tile.any.end, kBlockSlots), score_blocks);
  }

  using Weights = float[kAttentionRows][kChunk];

  // Turns base-2 scores into unnormalised weights, and adds them to the totals. A key's lane is fixed by its
  // position.
  PREFOLD_NOINLINE void weigh(const Tile& tile, Weights& weights) const {
    const auto weigh_keys = [&](int r, int first, int end) PREFOLD_INLINE_LAMBDA {
      const int row = tile.first_row + r;
      const float *from = scores(row, tile.position), peak = peaks_[row];
      Floats total = load(lane_totals_ + row * kLanes);
      for (ptrdiff_t key = first; key < end; key += kLanes) {
        const Floats weight = exp2(load(from + key) - peak);
        store(weights[r] + key, weight);
        total += weight;
      }
      store(lane_totals_ + row * kLanes, total);
    };
    if (tile.common.end - tile.common.first == kChunk) {
      for (int r = 0; r < tile.rows; ++r) weigh_keys(r, 0, kChunk);
    } else {
      for (int r = 0; r < tile.rows; ++r) {
        const KeyRange seen = keys_in_chunk(token_of(tile.first_row + r), tile.position);
        weigh_keys(r, seen.first / kLanes * kLanes, seen.end);
      }
    }
  }

  template <bool kWhole>
  void mix_keys(const Tile& tile, const Weights& weights, int first_row, int count, int first,
                int end) const {
    if (first >= end) return;
    with_tiles(count, 0, value_width_ / kBlockSlots, [&](auto rows, auto blocks, int from, int to) {
      mix_tile<rows(), blocks(), T, kWhole>(weights[first_row - tile.first_row], tile.chunk, tile.next, first,
                                            end, width_, from, to, outputs_ + first_row * width_);
    });
  }

  void mix_keys(const Tile& tile, const Weights& weights, int first_row, int count, int first,
                int end) const {
    const int first_whole = std::min(round_up(first, kBlockSlots), end);
    const int end_whole = std::max(end / kBlockSlots * kBlockSlots, first_whole);
    mix_keys<false>(tile, weights, first_row, count, first, first_whole);
    mix_keys<true>(tile, weights, first_row, count, first_whole, end_whole);
    mix_keys<false>(tile, weights, first_row, count, end_whole, end);
  }

  // A query never touches a value it cannot see, even with weight zero: that value may be another row's NaN.
  void mix(const Tile& tile) const {
    const int first = tile.common.first, end = std::max(first, tile.common.end);
    alignas(Floats) Weights weights;
    weigh(tile, weights);
    const auto mix_edge = [&](int from, int to) {
      for (int row = tile.first_row, stop = row + tile.rows; row < stop;) {
        const int count = std::min(group_ - row % group_, stop - row);
        const KeyRange keys = keys_in_chunk(token_of(row), tile.position);
        mix_keys(tile, weights, row, count, std::max(keys.first, from), std::min(keys.end, to));
        row += count;
      }
    };
    if (tile.any.first < first) mix_edge(0, first);
    mix_keys(tile, weights, tile.first_row, tile.rows, first, end);
    if (tile.any.end > end) mix_edge(end, kChunk);
  }

  const int value_width_ = round_up(cache_.value_size(), 16);
};

}  // namespace prefold::PREFOLD_ISA
