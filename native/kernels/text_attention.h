// Bidirectional attention within each of several packed texts, with no cache.
//
// The work is cut at fixed distances from a text's start, and each sum runs in order in its own lane. So a
// text's bits depend on neither its neighbours nor the threads.
#pragma once

#include <vector>

#include "kernels/attention_tiles.h"

namespace prefold::PREFOLD_ISA {

// out = a b, or out += the same. `a` has kRows rows, and `b` and `out` are kVectors vectors wide.
template <int kRows, int kVectors>
PREFOLD_INLINE void multiply_tile(Rows<const float> a, const float* b, ptrdiff_t b_stride, float* out,
                                  ptrdiff_t out_stride, bool accumulate) {
  Floats sums[kRows][kVectors];
  PREFOLD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = accumulate ? load(out + r * out_stride + v * kLanes) : Floats{};
  }
#pragma GCC unroll 2
  for (int k = 0; k < a.width; ++k) {
    Floats columns[kVectors];
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(b + k * b_stride + v * kLanes);
    PREFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats x = splat(a[r][k]);
      PREFOLD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(x, columns[v], sums[r][v]);
    }
  }
  PREFOLD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    PREFOLD_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + r * out_stride + v * kLanes, sums[r][v]);
  }
}

// The same for any number of rows.
template <int kVectors>
PREFOLD_NOINLINE void multiply_tiles(Rows<const float> a, const float* b, ptrdiff_t b_stride, float* out,
                                     ptrdiff_t out_stride, bool accumulate) {
  for (int first = 0; first < a.count; first += kAttentionRows) {
    with_constant<kAttentionRows>(a.count - first, [&](auto rows) PREFOLD_INLINE_LAMBDA {
      multiply_tile<rows(), kVectors>({a[first], rows(), a.width, a.stride}, b, b_stride,
                                      out + first * out_stride, out_stride, accumulate);
    });
  }
}

// A task is one KV head and a slice of one text's queries. It copies the keys and values that the slice sees,
// and then takes the queries a band at a time, so that their scores stay in the processor's cache.
class TextSlice {
 public:
  static constexpr int kMostQueries = 512;

  struct Place {
    int start, length;  // of the text
    int first;          // of the slice's queries, within the text
  };

  static size_t scratch_bytes(const TextAttention& attention, int longest) {
    const size_t keys = most_keys(attention, longest), width = round_up(attention.head_size, kLanes);
    return sizeof(float) * (2 * keys * width + kBand * (keys + kLine + width));
  }

  TextSlice(const TextAttention& attention, Place place, std::byte* scratch)
      : attention_(attention),
        place_(place),
        size_(attention.head_size),
        width_(round_up(size_, kLanes)),
        end_(std::min(place.first + kMostQueries, place.length)),
        first_key_(first_key(place.first)),
        keys_(reinterpret_cast<float*>(scratch)) {
    const ptrdiff_t keys = most_keys(attention, place.length);
    values_ = keys_ + keys * width_;
    scores_ = {values_ + keys * width_, kBand, 0, keys + kLine};  // so that rows fall in different sets
    mixed_ = scores_[kBand];
  }

  void attend(int kv_head, Rows<float> out) const {
    const int group = attention_.heads / attention_.kv_heads;
    copy_keys_and_values(kv_head);
    for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
      for (int first = place_.first; first < end_; first += kBand)
        attend_band(head, first, std::min(kBand, end_ - first), out);
    }
  }

 private:
  static constexpr int kPanelKeys = kAttentionVectors * kLanes, kBand = 4 * kAttentionRows;
  static constexpr int kKeysAhead = 8;
  static constexpr int kMixedKeys = 128;  // their values stay in L1 from tile to tile
  static constexpr int kLine = 16;        // numbers in a cache line

  static int most_keys(const TextAttention& attention, int length) {
    const int64_t seen = kMostQueries + int64_t{2} * attention.radius;
    return round_up(static_cast<int>(std::min<int64_t>(length, seen)), kPanelKeys);
  }

  int first_key(int query) const { return std::max(query - attention_.radius, 0); }
  int end_key(int query) const { return query + 1 + std::min(attention_.radius, place_.length - 1 - query); }
  const float* head_of(int token, int head) const {
    return attention_.qkv[place_.start + token] + head * size_;
  }

  // A token's heads are too far from the next one's for the processor to foresee them.
  void prefetch(const float* head) const {
    for (int d = 0; d < size_; d += kLine) __builtin_prefetch(head + d, 0, 2);
  }

  // Keys become [panel][dimension][key], scaled for a softmax in base 2. Values become [key][dimension].
  void copy_keys_and_values(int kv_head) const {
    const int count = end_key(end_ - 1) - first_key_, head = attention_.heads + kv_head;
    const float scale = attention_.scale * kLog2E;
    std::fill_n(keys_ + ptrdiff_t{(count - 1) / kPanelKeys} * kPanelKeys * size_, kPanelKeys * size_, 0.f);
    for (int key = 0; key < count; ++key) {
      const float *from = head_of(first_key_ + key, head), *value = from + attention_.kv_heads * size_;
      if (key + kKeysAhead < count) {
        prefetch(from + kKeysAhead * attention_.qkv.stride);
        prefetch(value + kKeysAhead * attention_.qkv.stride);
      }
      float* to = keys_ + ptrdiff_t{key / kPanelKeys} * kPanelKeys * size_ + key % kPanelKeys;
      for (int d = 0; d < size_; ++d) to[d * kPanelKeys] = from[d] * scale;
      for (int d = 0; d < size_; d += kLanes)
        store(values_ + ptrdiff_t{key} * width_ + d, load_some(value + d, size_ - d, 0));
    }
  }

  void attend_band(int head, int first, int rows, Rows<float> out) const {
    // From here on, keys are counted from the slice's first.
    const int low = first_key(first) - first_key_, high = end_key(first + rows - 1) - first_key_;
    const Rows<const float> queries{head_of(first, head), rows, size_, attention_.qkv.stride};
    for (int key = low / kPanelKeys * kPanelKeys; key < high; key += kPanelKeys) {
      with_constant<kAttentionVectors>(ceil_div(high - key, kLanes), [&](auto vectors) {
        const float* panel = keys_ + ptrdiff_t{key} * size_;
        multiply_tiles<vectors()>(queries, panel, kPanelKeys, scores_.data + key, scores_.stride, false);
      });
    }
    float totals[kBand];
    for (int r = 0; r < rows; ++r) {
      prefetch(out[place_.start + first + r] + head * size_);
      prefetch(head_of(std::min(first + kBand + r, end_ - 1), head));
      totals[r] = weigh(head, first + r, scores_[r], low, high);
    }
    for (int key = low; key < high; key += kMixedKeys) {
      const Rows<const float> weights{scores_.data + key, rows, std::min(kMixedKeys, high - key),
                                      scores_.stride};
      for (int d = 0; d < width_; d += kPanelKeys) {
        with_constant<kAttentionVectors>((width_ - d) / kLanes, [&](auto vectors) {
          const float* values = values_ + ptrdiff_t{key} * width_ + d;
          multiply_tiles<vectors()>(weights, values, width_, mixed_ + d, width_, key > low);
        });
      }
    }
    for (int r = 0; r < rows; ++r) {
      float* target = out[place_.start + first + r] + head * size_;
      const float share = 1 / totals[r];
      for (int d = 0; d < size_; d += kLanes)
        store_some(target + d, size_ - d, load(mixed_ + r * width_ + d) * share);
    }
  }

  // Turns a query's scores into weights, with zeros for the band's other keys, and returns their sum.
  float weigh(int head, int query, float* scores, int low, int high) const {
    const int first = first_key(query) - first_key_, end = end_key(query) - first_key_;
    if (attention_.bias.data) {
      const float* bias = attention_.bias[head] + (attention_.bias.width / 2 + first_key(query) - query);
      for (int i = 0; i < end - first; ++i) scores[first + i] += bias[i] * kLog2E;
    }
    const float total = exponentiate(scores, first, end);
    std::fill(scores + low, scores + first, 0.f);
    std::fill(scores + end, scores + high, 0.f);
    return total;
  }

  const TextAttention& attention_;
  Place place_;
  int size_, width_, end_, first_key_;
  float *keys_, *values_, *mixed_;
  Rows<float> scores_;
};

inline void attend_texts(ThreadPool& pool, const TextAttention& attention, Rows<float> out) {
  std::vector<TextSlice::Place> slices;
  int start = 0, longest = 0;
  for (const int length : attention.lengths) {
    for (int first = 0; first < length; first += TextSlice::kMostQueries)
      slices.push_back({start, length, first});
    start += length;
    longest = std::max(longest, length);
  }
  pool.reserve_thread_scratch(TextSlice::scratch_bytes(attention, longest));
  pool.run(static_cast<int>(slices.size()) * attention.kv_heads, [&](int task, int thread) {
    const TextSlice slice(attention, slices[task / attention.kv_heads], pool.thread_scratch(thread));
    slice.attend(task % attention.kv_heads, out);
  });
}

}  // namespace prefold::PREFOLD_ISA
