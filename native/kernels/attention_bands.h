// How paged attention divides its work, whatever the type of the cache.
//
// A thread takes one KV head and a band, which is a range of neighbouring query tokens. For each chunk of key
// positions, neighbours whose page tables agree there form a run and are multiplied together, so a shared
// prefix is read once for all of them.
#pragma once

#include <numeric>

#include "kernels/attention_tiles.h"

namespace prefold::PREFOLD_ISA {

// A band's scores should stay in L2.
constexpr int kBandScores = 96 << 10;
constexpr int kTasksPerThread = 8;
constexpr int kFewestBandQueries = 24, kMostBandQueries = 96;

struct KeyRange {
  int first, end;
};

inline KeyRange visible_keys(const Attention& attention, int token) {
  return {attention.first_keys ? attention.first_keys[token] : 0, attention.positions[token] + 1};
}

struct Band {
  int first_token, end_token;
  KeyRange keys;  // of all its tokens, widened to whole chunks

  // An odd number of cache lines, so that the rows of scores do not compete for one cache set.
  ptrdiff_t stride() const { return keys.end - keys.first + 16; }
};

inline std::vector<Band> plan_bands(const Attention& attention, int group, int key_heads, int threads) {
  const int tokens = attention.queries.count;
  // Enough tasks that no thread waits long for the last, each of whole tiles.
  const int tile_tokens = kAttentionRows / std::gcd(kAttentionRows, group);
  const int even_share =
      round_up(ceil_div(tokens, ceil_div(kTasksPerThread * threads, key_heads)), tile_tokens);
  std::vector<Band> bands;
  // Kept from token to token, since the other threads wait for this loop.
  ptrdiff_t stride = 0, most_tokens = 0;
  for (int token = 0; token < tokens; ++token) {
    const KeyRange seen = visible_keys(attention, token);
    const KeyRange keys{seen.first / kChunk * kChunk, round_up(seen.end, kChunk)};
    if (!bands.empty() &&
        (attention.share_prefixes || attention.table_starts[token] == attention.table_starts[token - 1])) {
      Band& last = bands.back();
      const Band grown{last.first_token,
                       token + 1,
                       {std::min(last.keys.first, keys.first), std::max(last.keys.end, keys.end)}};
      if (grown.stride() != stride) {
        stride = grown.stride();
        const auto queries =
            std::clamp<ptrdiff_t>(kBandScores / stride, kFewestBandQueries, kMostBandQueries);
        most_tokens = std::min<ptrdiff_t>(even_share, queries / kAttentionRows * kAttentionRows / group);
      }
      if (token - last.first_token < most_tokens) {
        last = grown;
        continue;
      }
    }
    bands.push_back({token, token + 1, keys});
  }
  return bands;
}

// One head of one band: its scratch, and the walk over its tiles.
class BandAttention {
 public:
  static size_t scratch_bytes(const Band& band, int group, int width) {
    const size_t rows = static_cast<size_t>(band.end_token - band.first_token) * group;
    return (2 * kChunk * width + rows * (2 * width + band.stride() + kLanes + 2)) * sizeof(float);
  }

  BandAttention(const Attention& attention, const LayerCache& cache, const Band& band, int group, int head,
                std::byte* scratch)
      : attention_(attention),
        cache_(cache),
        band_(band),
        shared_(find_shared()),
        group_(group),
        head_(head),
        width_(cache.width()),
        rows_((band.end_token - band.first_token) * group),
        gathered_(scratch),
        queries_(reinterpret_cast<float*>(scratch) + 2 * kChunk * width_),
        outputs_(queries_ + rows_ * width_),
        scores_(outputs_ + rows_ * width_),
        lane_totals_(scores_ + rows_ * band.stride()),
        peaks_(lane_totals_ + rows_ * kLanes),
        query_scales_(peaks_ + rows_) {}

 protected:
  // Tokens that read the same pages for the chunk at `position`. `longest` reaches furthest into it.
  struct Run {
    int position, first_token, end_token, longest;
    bool sees_all = false;  // every token sees every key of the chunk
  };

  // A few queries of a run. They all see the keys in `common`, and together those in `any`.
  struct Tile {
    int position, first_row, rows;
    KeyRange common, any;
    const Chunk &chunk, &next;
    bool fetches;  // no earlier tile has fetched `next`
  };

  int token_of(int row) const { return band_.first_token + row / group_; }
  int query_head(int row) const { return head_ * group_ + row % group_; }
  const float* query(int row) const {
    return attention_.queries[token_of(row)] + query_head(row) * cache_.head_size;
  }
  const int32_t* table(int token) const { return attention_.pages + attention_.table_starts[token]; }
  float* scores(int row, int position) const {
    return scores_ + row * band_.stride() + position - band_.keys.first;
  }

  int slot(int token, int position) const {
    return table(token)[position / attention_.page_size] * attention_.page_size +
           position % attention_.page_size;
  }

  // Counted from the start of the chunk; empty when the token sees none of it.
  KeyRange keys_in_chunk(int token, int position) const {
    const KeyRange keys = visible_keys(attention_, token);
    return {std::max(keys.first - position, 0), std::min(keys.end - position, kChunk)};
  }

  bool sees(int token, int position) const {
    const KeyRange keys = keys_in_chunk(token, position);
    return keys.first < keys.end;
  }

  bool same_pages(int a, int b, int position) const {
    if (table(a) == table(b)) return true;
    const int last = position + kChunk - 1, first_page = position / attention_.page_size;
    return std::min(attention_.positions[a], attention_.positions[b]) >= last &&
           std::equal(table(a) + first_page, table(a) + last / attention_.page_size + 1,
                      table(b) + first_page);
  }

  // The keys that the whole band sees, on the same pages. Found once, to spare a search for every chunk.
  KeyRange find_shared() const {
    KeyRange shared = band_.keys;
    for (int token = band_.first_token; token < band_.end_token; ++token) {
      const KeyRange keys = visible_keys(attention_, token);
      shared = {std::max(shared.first, keys.first), std::min(shared.end, keys.end)};
      if (token == band_.first_token || table(token) == table(token - 1)) continue;
      const int32_t *pages = table(token), *end = pages + shared.end / attention_.page_size;
      shared.end =
          static_cast<int>(std::mismatch(pages, end, table(token - 1)).first - pages) * attention_.page_size;
    }
    return shared;
  }

  // Empty after the last one.
  Run run_from(int position, int token) const {
    for (; position < band_.keys.end; position += kChunk, token = band_.first_token) {
      if (token == band_.first_token && position >= shared_.first && position + kChunk <= shared_.end)
        return {position, token, band_.end_token, token, true};
      while (token < band_.end_token && !sees(token, position)) ++token;
      if (token == band_.end_token) continue;
      Run run{position, token, token + 1, token};
      for (int& end = run.end_token;
           end < band_.end_token && sees(end, position) && same_pages(end - 1, end, position); ++end) {
        if (attention_.positions[end] > attention_.positions[run.longest]) run.longest = end;
      }
      return run;
    }
    return {};
  }

  // MLA rows are first copied into blocks, slot by slot, as are pages that are not whole blocks.
  bool gathers() const { return attention_.page_size % kBlockSlots || cache_.latent; }
  std::byte* gathered(int block) const { return gathered_ + block * kBlockSlots * cache_.head_bytes(); }

  Chunk locate(const Run& run) const {
    if (gathers()) return {{gathered(0), gathered(1), gathered(2), gathered(3)}};
    const int last_block = (keys_in_chunk(run.longest, run.position).end - 1) / kBlockSlots;
    Chunk chunk;
    for (int block = 0; block < kChunkBlocks; ++block) {
      const int first_slot = slot(run.longest, run.position + std::min(block, last_block) * kBlockSlots);
      chunk.blocks[block] = cache_.block(first_slot / kBlockSlots, head_);
    }
    return chunk;
  }

  void narrow(Tile& tile) const {
    tile.any = {kChunk, 0};
    for (int token = token_of(tile.first_row), last = token_of(tile.first_row + tile.rows - 1); token <= last;
         ++token) {
      const KeyRange keys = keys_in_chunk(token, tile.position);
      tile.common = {std::max(tile.common.first, keys.first), std::min(tile.common.end, keys.end)};
      tile.any = {std::min(tile.any.first, keys.first), std::max(tile.any.end, keys.end)};
    }
  }

  // `gather(slot, block, offset)` copies a slot of the cache to that offset of a block.
  template <class Gather, class Visit>
  void for_each_tile(const Gather& gather, const Visit& visit) const {
    Run run = run_from(band_.keys.first, band_.first_token);
    Chunk next = locate(run), later;
    // The rows' own chunks will come from memory, so tiles of the shared ones with nothing to fetch get them.
    Run unshared = run_from(std::max(shared_.end / kChunk * kChunk, band_.keys.first), band_.first_token);
    while (run.first_token < run.end_token) {
      for (int key = 0; gathers() && key < keys_in_chunk(run.longest, run.position).end; ++key)
        gather(slot(run.longest, run.position + key), gathered(key / kBlockSlots), key % kBlockSlots);
      const Chunk chunk = next;
      const Run following = run_from(run.position, run.end_token);
      if (following.first_token < following.end_token) next = locate(following);
      const int end_row = (run.end_token - band_.first_token) * group_;
      const int first_row = (run.first_token - band_.first_token) * group_;
      for (int row = first_row; row < end_row; row += kAttentionRows) {
        const int rows = std::min(kAttentionRows, end_row - row);
        const bool is_spare = run.sees_all && row > first_row && unshared.first_token < unshared.end_token;
        if (is_spare) {
          later = locate(unshared);
          unshared = run_from(unshared.position, unshared.end_token);
        }
        const bool fetches = is_spare || row == first_row;
        Tile tile{run.position, row, rows, {0, kChunk}, {0, kChunk}, chunk, is_spare ? later : next, fetches};
        if (!run.sees_all) narrow(tile);
        visit(tile);
      }
      run = following;
    }
  }

  float sink(int row) const {
    return attention_.sinks ? attention_.sinks[query_head(row)] * kLog2E : -kInfinity;
  }

  // Applies any soft cap to the scores, and readies the softmax.
  void find_peaks() const {
    for (int row = 0; row < rows_; ++row) {
      const KeyRange keys = visible_keys(attention_, token_of(row));
      const int first = keys.first - band_.keys.first, end = keys.end - band_.keys.first;
      float* row_scores = scores_ + row * band_.stride();
      if (attention_.soft_cap > 0) cap_scores(row_scores, first, end, attention_.soft_cap * kLog2E);
      peaks_[row] = find_peak(row_scores, first, end, sink(row));
    }
    std::fill_n(lane_totals_, rows_ * kLanes, 0.f);
  }

  void write_outputs(Rows<float> out) const {
    const int size = cache_.value_size();
    for (int row = 0; row < rows_; ++row) {
      float* target = out[token_of(row)] + query_head(row) * size;
      // A sink of minus infinity adds nothing.
      const float scale =
          1 / (sum_of(load(lane_totals_ + row * kLanes)) + exp2(splat(sink(row) - peaks_[row]))[0]);
      for (int d = 0; d < size; ++d) target[d] = outputs_[row * width_ + d] * scale;
    }
  }

  const Attention& attention_;
  const LayerCache& cache_;
  const Band band_;
  const KeyRange shared_;
  const int group_, head_, width_, rows_;
  std::byte* const gathered_;
  float *const queries_, *const outputs_, *const scores_;
  float* const lane_totals_;  // a vector for each row, whose sum is the denominator of its softmax
  float* const peaks_;
  float* const query_scales_;  // of integers
};

template <class Arithmetic>
void attend(ThreadPool& pool, const Attention& attention, const LayerCache& cache, Rows<float> out) {
  const int group = out.width / (cache.heads * cache.value_size());
  const std::vector<Band> bands = plan_bands(attention, group, cache.heads, pool.size());
  size_t scratch = 0;
  for (const Band& band : bands)
    scratch = std::max(scratch, BandAttention::scratch_bytes(band, group, cache.width()));
  pool.reserve_thread_scratch(scratch);
  // Head by head, so that a thread finds a shared prefix still in its cache for the next band.
  const int count = static_cast<int>(bands.size());
  pool.run(count * cache.heads, [&](int task, int thread) {
    Arithmetic(attention, cache, bands[task % count], group, task / count, pool.thread_scratch(thread))
        .run(out);
  });
}

}  // namespace prefold::PREFOLD_ISA
