// Paged attention over a k16v8 cache. Scores are sums of 16-bit products, and outputs of 8-bit ones.
//
// A query is rounded once, and its weights once for each chunk, at fixed absolute positions. Sums of integers
// are exact, and an output adds up its chunks in order. So however queries are grouped, the bits are the
// same.
#pragma once

#include "kernels/attention_bands.h"
#include "kernels/cache_rounding.h"
#include "kernels/cache_slots.h"
#include "kernels/dots.h"

namespace prefold::PREFOLD_ISA {

// For x up to 0, within 0.2%, which is finer than a weight's byte. NaN stays NaN. It stops at 2^-64, which
// keeps slow subnormal numbers out of the products that follow.
PREFOLD_INLINE Floats rough_exp2(Floats x) {
  x = max(splat(-64.f), x);
  const Floats rounded = x + (kRounder + 127);
  const Floats rest = x - (rounded - (kRounder + 127));
  const Floats series = fma(fma(splat(0.23842894f), rest, splat(0.70344801f)), rest, splat(1.00044314f));
  return series * as<Floats>(as<Bits>(rounded) << 23);
}

template <class Dots>
class IntegerAttention : public BandAttention {
 public:
  using BandAttention::BandAttention;

  void run(Rows<float> out) {
    const auto gather = [&](int from, std::byte* block, int offset) {
      IntegerSlot(block, width_, offset).copy_from(slot_of<IntegerSlot>(cache_, from, head_), width_);
    };
    // A tile multiplies the keys beside its own too, and what was left in the scratch could overflow.
    if (gathers()) std::fill(gathered(0), gathered(kChunkBlocks), std::byte{});
    for (int row = 0; row < rows_; ++row) {
      query_scales_[row] =
          round_by_length<2>(query(row), cache_.head_size, integer_query(row)) * (attention_.scale * kLog2E);
    }
    for_each_tile(gather, [&](const Tile& tile) {
      with_constant<kAttentionRows>(tile.rows, [&](auto rows) { score<rows()>(tile); });
    });
    find_peaks();
    std::fill(outputs_, scores_, 0.f);
    for_each_tile(gather, [&](const Tile& tile) { mix(tile); });
    write_outputs(out);
  }

 private:
  static constexpr int kTileWidth = kAttentionVectors * kLanes;

  // A tile's weights, times the scales of their values. Zero for a key that the row does not see.
  struct Weights {
    alignas(Ints) uint8_t bytes[kAttentionRows][kChunk];
    float scales[kAttentionRows];
  };

  int16_t* integer_query(int row) const { return reinterpret_cast<int16_t*>(queries_) + row * width_; }

  // The first slot of a block, whose parts lead to those of the others.
  IntegerSlot block_of(const Chunk& chunk, size_t block) const {
    return {const_cast<std::byte*>(chunk.blocks[block]), width_};
  }

  template <int kRows>
  PREFOLD_NOINLINE void score(const Tile& tile) const {
    constexpr size_t kPerBlock = kBlockSlots / kLanes;
    const ptrdiff_t width = width_, stride = band_.stride();
    const int16_t* queries = integer_query(tile.first_row);
    const float* scales = query_scales_ + tile.first_row;
    float* const to = scores(tile.first_row, tile.position);
    const bool prefetches = tile.fetches;
    for (size_t first = tile.any.first / kTileWidth * kTileWidth, end = tile.any.end; first < end;
         first += kTileWidth) {
      const auto block = [&](const Chunk& chunk, int v) {
        return block_of(chunk, first / kBlockSlots + v / kPerBlock);
      };
      const auto offset = [&](int v) { return first % kBlockSlots + v % kPerBlock * kLanes; };
      const int16_t *keys[kAttentionVectors], *ahead[kAttentionVectors];
      for (int v = 0; v < kAttentionVectors; ++v) {
        keys[v] = block(tile.chunk, v).key + 2 * offset(v);
        ahead[v] = block(tile.next, v).key;
      }
      Ints sums[kRows][kAttentionVectors] = {};
      for (ptrdiff_t d = 0; d < width; d += 2) {
        Ints pairs[kAttentionVectors];
        PREFOLD_UNROLL
        for (int v = 0; v < kAttentionVectors; ++v) {
          if (prefetches && v % kPerBlock == 0) __builtin_prefetch(ahead[v] + d * kBlockSlots, 0, 2);
          pairs[v] = read<Ints>(keys[v] + d * kBlockSlots);
        }
        PREFOLD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto query = read<int32_t>(queries + r * width + d);
          PREFOLD_UNROLL
          for (int v = 0; v < kAttentionVectors; ++v) {
            sums[r][v] = Dots::shorts(sums[r][v], pairs[v], query);
            keep_in_order(sums[r][v]);
          }
        }
      }
      PREFOLD_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        if (prefetches) __builtin_prefetch(block(tile.next, v).key_scale, 0, 2);
        const Floats key_scales = load(block(tile.chunk, v).key_scale + offset(v));
        PREFOLD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          store(to + r * stride + first + v * kLanes,
                __builtin_convertvector(sums[r][v], Floats) * key_scales * scales[r]);
        }
      }
    }
  }

  // The scale of a value that a query cannot see is left out, even with weight zero: it may be another row's
  // NaN.
  PREFOLD_NOINLINE void weigh(const Tile& tile, Weights& weights) const {
    constexpr int kVectors = kChunk / kLanes;
    Floats scales[kVectors];
    PREFOLD_UNROLL
    for (int key = 0; key < kChunk; key += kLanes) {
      if (key % kBlockSlots == 0)
        __builtin_prefetch(block_of(tile.next, key / kBlockSlots).value_scale, 0, 2);
      scales[key / kLanes] = load(block_of(tile.chunk, key / kBlockSlots).value_scale + key % kBlockSlots);
    }
    // In two passes, so that the rows' chains of additions and divisions overlap.
    Floats running[kAttentionRows][kVectors];
    float bounds[kAttentionRows];
    const auto add_up = [&](int r, const auto& visible) PREFOLD_INLINE_LAMBDA {
      const int row = tile.first_row + r;
      const float *from = scores(row, tile.position), peak = peaks_[row];
      Floats total = load(lane_totals_ + row * kLanes), scaled{};
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats weight = visible(v, rough_exp2(load(from + v * kLanes) - peak));
        total += weight;
        running[r][v] = scaled = fma(weight, visible(v, scales[v]), scaled);
      }
      store(lane_totals_ + row * kLanes, total);
      bounds[r] = bound_of_weights(scaled);
    };
    for (int r = 0; r < tile.rows; ++r) {
      if (tile.common.end - tile.common.first == kChunk) {
        add_up(r, [](int, Floats x) { return x; });
      } else {
        const KeyRange seen = keys_in_chunk(token_of(tile.first_row + r), tile.position);
        Ints lanes{};
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
        add_up(r, [&](int v, Floats x) {
          const Ints keys = lanes + v * kLanes;
          return ((keys >= seen.first) & (keys < seen.end)) ? x : Floats{};
        });
      }
    }
    for (int r = 0; r < tile.rows; ++r)
      weights.scales[r] = round_by_sum(running[r], bounds[r], weights.bytes[r]);
  }

  // Adds the weighted values to dimensions [first, end) of the outputs, kVectors vectors at a time.
  template <int kRows, int kVectors>
  PREFOLD_NOINLINE void mix(const Tile& tile, const Weights& weights, ptrdiff_t first, ptrdiff_t end) const {
    const ptrdiff_t width = width_;
    const size_t first_block = tile.any.first / kBlockSlots, end_block = ceil_div(tile.any.end, kBlockSlots);
    float* const outputs = outputs_ + tile.first_row * width;
    const bool prefetches = tile.fetches;
    for (ptrdiff_t d = first; d < end; d += kVectors * kLanes) {
      Ints sums[kRows][kVectors] = {};
      for (size_t block = first_block; block < end_block; ++block) {
        const int8_t* values = block_of(tile.chunk, block).value + 4 * d;
        if (prefetches) {
          const int8_t* ahead = block_of(tile.next, block).value + kBlockSlots * d;
          PREFOLD_UNROLL
          for (int i = 0; i < kBlockSlots * kVectors * kLanes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
        }
        PREFOLD_UNROLL
        for (int key = 0; key < kBlockSlots; key += 4) {
          Ints quads[kVectors];
          PREFOLD_UNROLL
          for (int v = 0; v < kVectors; ++v) quads[v] = read<Ints>(values + key * width + 4 * v * kLanes);
          PREFOLD_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Ints weight = splat(read<int32_t>(weights.bytes[r] + block * kBlockSlots + key));
            PREFOLD_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              sums[r][v] = Dots::small(sums[r][v], weight, quads[v]);
              keep_in_order(sums[r][v]);
            }
          }
        }
      }
      PREFOLD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(weights.scales[r]);
        PREFOLD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* output = outputs + r * width + d + v * kLanes;
          store(output, fma(__builtin_convertvector(Dots::widen(sums[r][v]), Floats), scale, load(output)));
        }
      }
    }
  }

  void mix(const Tile& tile) const {
    Weights weights;
    weigh(tile, weights);
    const int whole = width_ / kTileWidth * kTileWidth;
    with_constant<kAttentionRows>(tile.rows, [&](auto rows) {
      mix<rows(), kAttentionVectors>(tile, weights, 0, whole);
      if constexpr (kTileWidth > 16) mix<rows(), 16 / kLanes>(tile, weights, whole, width_);
    });
  }
};

}  // namespace prefold::PREFOLD_ISA
