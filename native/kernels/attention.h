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
    std::fill(queries_, scores_, 0.f);
    for (int row = 0; row < rows_; ++row) {
      const float* from = query(row);
      for (int d = 0; d < cache_.head_size; ++d) queries_[row * width_ + d] = from[d] * factor;
    }
    for_each_tile([&](auto... where) { gather(Part::keys, where...); },
                  [&](const Tile& tile) { score(tile); });
    for (int row = 0; row < rows_; ++row) totals_[row] = reduce_scores(row, exponentiate);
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

  void score(const Tile& tile) const {
    for (int key = tile.any.first / kLanes * kLanes; key < tile.any.end; key += kAttentionVectors * kLanes) {
      with_constant<kAttentionRows>(tile.rows, [&](auto rows) {
        with_constant<kAttentionVectors>(ceil_div(tile.any.end - key, kLanes), [&](auto vectors) {
          score_tile<decltype(rows)::value, vectors(), T>(
              queries_ + tile.first_row * width_, width_, tile.chunk, tile.next, key,
              scores(tile.first_row, tile.position), band_.stride());
        });
      });
    }
  }

  void mix_keys(const Tile& tile, int first_row, int count, int first, int end) const {
    if (first >= end) return;
    for (int d = 0; d < value_width_; d += kAttentionVectors * kLanes) {
      with_constant<kAttentionRows>(count, [&](auto rows) {
        with_constant<kAttentionVectors>((value_width_ - d) / kLanes, [&](auto vectors) {
          mix_tile<decltype(rows)::value, vectors(), T>(scores(first_row, tile.position), band_.stride(),
                                                        tile.chunk, tile.next, first, end, width_, d,
                                                        outputs_ + first_row * width_);
        });
      });
    }
  }

  // A query never touches a value it cannot see, even with weight zero: that value may be another row's NaN.
  void mix(const Tile& tile) const {
    const int first = tile.common.first, end = std::max(first, tile.common.end);
    const auto mix_edge = [&](int from, int to) {
      for (int row = tile.first_row, stop = row + tile.rows; row < stop;) {
        const int count = std::min(group_ - row % group_, stop - row);
        const KeyRange keys = keys_in_chunk(token_of(row), tile.position);
        mix_keys(tile, row, count, std::max(keys.first, from), std::min(keys.end, to));
        row += count;
      }
    };
    if (tile.any.first < first) mix_edge(0, first);
    mix_keys(tile, tile.first_row, tile.rows, first, end);
    if (tile.any.end > end) mix_edge(end, kChunk);
  }

  const int value_width_ = round_up(cache_.value_size(), 16);
};

}  // namespace prefold::PREFOLD_ISA
