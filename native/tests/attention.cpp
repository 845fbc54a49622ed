// Tests of the paged attention kernel.
#include <algorithm>
#include <array>

#include "tests/caches.h"

namespace prefold::tests {
namespace {

struct Heads {
  int keys, group, size;
};

// Its first `shared` tokens are those of the first sequence, and its last `queries` tokens attend.
struct Sequence {
  int length, shared, queries;
};

// Prefill and decode side by side, with prefixes that end before, on and after the edge of a chunk.
const std::vector<Sequence> kMixed = {{200, 0, 3}, {201, 200, 1}, {140, 128, 14}, {131, 130, 1}, {64, 64, 1},
                                      {66, 63, 1}, {70, 63, 9},   {1, 0, 1},      {37, 0, 37},   {129, 0, 1}};

struct Query {
  int sequence, position;
};

// The numbers of a step, apart from where they are stored.
struct Batch {
  Heads heads;
  CacheType type;
  std::vector<Sequence> sequences;
  std::vector<Table> tokens;  // in the layout that `OwnedCache::store` takes
  std::vector<Query> places;
  Table queries{0, 0};
  float soft_cap = 0;
  std::vector<float> sinks;

  Batch(Random& random, Heads shape, CacheType cache_type, const std::vector<Sequence>& all, float spread = 1)
      : heads(shape), type(cache_type), sequences(all) {
    for (const Sequence& sequence : all) {
      Table own(sequence.length, (1 + 2 * heads.keys) * heads.size);
      own.fill([&](int r, int c) -> double {
        if (r < sequence.shared) return tokens[0][r][c];
        return type == float16 ? round_to_half(random.bell()) : random.bell();
      });
      for (int position = sequence.length - sequence.queries; position < sequence.length; ++position) {
        places.push_back({static_cast<int>(tokens.size()), position});
      }
      tokens.push_back(own);
    }
    queries = Table(static_cast<int>(places.size()), heads.keys * heads.group * heads.size, random, spread);
  }

  float scale() const { return 1 / std::sqrt(static_cast<float>(heads.size)); }

  void add_sinks(Random& random) {
    for (int head = 0; head < heads.keys * heads.group; ++head) sinks.push_back(random.between(-2, 6));
  }
};

// A batch on shuffled pages of a cache whose other slots hold NaN.
class Paged {
 public:
  Paged(Test& test, const Batch& batch, int page_size)
      : kernels_(test.kernels),
        batch_(batch),
        page_size_(page_size),
        cache_(count_pages() * page_size, batch.heads.keys, batch.heads.size, batch.type) {
    const int slots = count_pages() * page_size;
    cache_.store(test, Table(slots, batch.tokens[0].width), test.random.permutation(slots));
    auto free = test.random.permutation(count_pages());
    std::vector<int32_t> starts;
    for (size_t s = 0; s < batch.sequences.size(); ++s) {
      starts.push_back(static_cast<int32_t>(pages_.size()));
      std::vector<int32_t> targets;
      for (int position = 0; position < batch.sequences[s].length; ++position) {
        if (position % page_size == 0) {
          const bool shared = position + page_size <= batch.sequences[s].shared;
          pages_.push_back(shared ? pages_[position / page_size] : free.back());
          free.pop_back();
        }
        targets.push_back(pages_.back() * page_size + position % page_size);
      }
      cache_.store(test, batch.tokens[s], targets);
    }
    pages_.shrink_to_fit();
    for (const Query& query : batch.places) {
      positions_.push_back(query.position);
      table_starts_.push_back(starts[query.sequence]);
    }
  }

  Table attend(ThreadPool& pool, int window, bool share = true) const {
    return attend(pool, window, share, 0, batch_.queries.count);
  }

  Table attend(ThreadPool& pool, int window, bool share, int first, int count) const {
    Table out(count, batch_.queries.width);
    std::vector<int32_t> first_keys;
    for (const int32_t position : positions_) first_keys.push_back(std::max(0, position + 1 - window));
    const Attention attention{batch_.queries.in(first, count),
                              &positions_[first],
                              window ? &first_keys[first] : nullptr,
                              &table_starts_[first],
                              pages_.data(),
                              page_size_,
                              batch_.scale(),
                              share,
                              batch_.soft_cap,
                              batch_.sinks.empty() ? nullptr : batch_.sinks.data()};
    kernels_.attend(pool, attention, cache_.view, out.out());
    return out;
  }

 private:
  int count_pages() const {
    int pages = 0;
    for (const Sequence& sequence : batch_.sequences) pages += sequence.length / page_size_ + 1;
    return pages;
  }

  const Kernels& kernels_;
  const Batch& batch_;
  const int page_size_;
  const OwnedCache cache_;
  std::vector<int32_t> pages_, positions_, table_starts_;
};

std::vector<double> reference(const Batch& batch, int row, int head, int window) {
  const auto [sequence, position] = batch.places[row];
  const int size = batch.heads.size, first = window ? std::max(0, position + 1 - window) : 0;
  const int keys = (1 + head / batch.heads.group) * size, values = keys + batch.heads.keys * size;
  const Table& tokens = batch.tokens[sequence];
  const float* query = batch.queries[row] + head * size;
  std::vector<double> scores, mixed(size);
  for (int p = first; p <= position; ++p) {
    double score = 0;
    for (int d = 0; d < size; ++d) score += double{query[d]} * tokens[p][keys + d];
    score *= batch.scale();
    scores.push_back(batch.soft_cap ? batch.soft_cap * std::tanh(score / batch.soft_cap) : score);
  }
  if (!batch.sinks.empty()) scores.push_back(batch.sinks[head]);
  const double peak = *std::max_element(scores.begin(), scores.end());
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - peak);
  for (int p = first; p <= position; ++p) {
    const double weight = scores[p - first] / total;
    for (int d = 0; d < size; ++d) mixed[d] += weight * tokens[p][values + d];
  }
  return mixed;
}

// Values have unit variance, so the bound is absolute. Bytes err far more, most where few keys share the
// weight.
void check_row(Test& test, const Batch& batch, const Table& out, int row, int window, double bound = 3e-6) {
  const int size = batch.heads.size;
  if (batch.type == k16v8) bound = 0.1;
  for (int head = 0; head < out.width / size; ++head) {
    const auto expected = reference(batch, row, head, window);
    for (int d = 0; d < size; ++d) test.near("output", out[row][head * size + d], expected[d], bound);
  }
}

// The root mean square of the outputs' errors, over that of the outputs.
double relative_error(const Batch& batch, const Table& out, int window = 0) {
  const int size = batch.heads.size;
  double errors = 0, squares = 0;
  for (int row = 0; row < out.count; ++row) {
    for (int head = 0; head < out.width / size; ++head) {
      const auto expected = reference(batch, row, head, window);
      for (int d = 0; d < size; ++d) {
        errors += std::pow(out[row][head * size + d] - expected[d], 2);
        squares += std::pow(expected[d], 2);
      }
    }
  }
  return std::sqrt(errors / squares);
}

PREFOLD_TEST(attend_matches_reference) {
  int turn = 0;
  for (const Heads heads : {Heads{1, 1, 2}, {3, 3, 6}, {2, 7, 24}, {2, 2, 64}, {1, 1, 130}, {1, 100, 2}}) {
    for (const CacheType type : {float32, float16, k16v8}) {
      const Batch batch(test.random, heads, type, kMixed);
      for (const int window : {0, std::array{1, 5, 64, 100, 17}[turn % 5]}) {
        const int page_size = std::array{1, 3, 16, 64, 48, 128, 16}[turn++ % 7];
        test.describe("heads", heads.keys, heads.group, heads.size, name_of(type), "window", window, "page",
                      page_size);
        const Table out = Paged(test, batch, page_size).attend(test.pool, window);
        for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, window);
        test.near("relative error", relative_error(batch, out, window), 0, 0.05);
        test.gaps_untouched(out);
      }
    }
  }
}

PREFOLD_TEST(attend_handles_wide_heads) {
  for (const CacheType type : {float16, k16v8}) {
    for (const Heads heads : {Heads{2, 4, 256}, {1, 8, 512}}) {
      test.describe(name_of(type), "head size", heads.size);
      const Batch batch(test.random, heads, type, {{70, 0, 13}, {67, 64, 1}});
      const Table out = Paged(test, batch, 16).attend(test.pool, 0);
      for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, 0);
    }
  }
}

// The smallest cap saturates, and the largest must leave the scores as precise as they were.
PREFOLD_TEST(attend_applies_soft_caps_and_sinks) {
  for (const float cap : {0.f, 0.01f, 1.5f, 50.f, 1e5f}) {
    for (const auto& [type, sinks] : {std::pair{float32, false}, {float16, true}, {k16v8, true}}) {
      Batch batch(test.random, {2, 3, 24}, type, kMixed);
      batch.soft_cap = cap;
      if (sinks) batch.add_sinks(test.random);
      for (const int window : {0, 21}) {
        test.describe(name_of(type), "cap", cap, "sinks", sinks, "window", window);
        const Table out = Paged(test, batch, 16).attend(test.pool, window);
        for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, window);
      }
    }
  }
}

PREFOLD_TEST(attend_handles_sinks_far_from_the_scores) {
  for (const CacheType type : {float32, k16v8}) {
    test.describe(name_of(type));
    Batch batch(test.random, {1, 3, 16}, type, kMixed);
    batch.sinks = {500, -500, -kInfinity};
    const Table out = Paged(test, batch, 16).attend(test.pool, 0);
    for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, 0);
  }
}

PREFOLD_TEST(attend_hides_no_spoiled_key_under_a_soft_cap) {
  for (const CacheType type : {float16, k16v8}) {
    test.describe(name_of(type));
    for (const float spoiled : {kNaN, kInfinity}) {
      Batch batch(test.random, {1, 2, 8}, type, {{40, 0, 40}});
      batch.soft_cap = 2;
      batch.tokens[0][21][8] = spoiled;
      const Table out = Paged(test, batch, 16).attend(test.pool, 0);
      for (int row = 0; row < out.count; ++row)
        row >= 21 ? test.holds("NaN", std::isnan(out[row][0])) : check_row(test, batch, out, row, 0);
    }
  }
}

PREFOLD_TEST(attend_reads_latent_rows) {
  constexpr int kWidth = 26, kLatent = 20, kTokens = 150;
  Batch batch(test.random, {1, 6, kWidth}, float32, {{kTokens, 0, 9}});
  std::vector<float> rows;
  for (int token = 0; token < kTokens; ++token) {
    float* key = batch.tokens[0][token] + kWidth;
    std::copy_n(key, kWidth, key + kWidth);
    rows.insert(rows.end(), key, key + kWidth);
  }
  std::vector<int32_t> positions, zeros(batch.places.size());
  for (const Query& query : batch.places) positions.push_back(query.position);
  const Attention attention{batch.queries.in(0, 9), positions.data(), nullptr,       zeros.data(),
                            zeros.data(),           kTokens,          batch.scale(), true};
  Table out(9, 6 * kLatent);
  test.kernels.attend(test.pool, attention, {rows.data(), float32, 2, kWidth, kLatent}, out.out());
  for (int row = 0; row < out.count; ++row) {
    for (int at = 0; at < out.width; ++at)
      test.near("output", out[row][at], reference(batch, row, at / kLatent, 0)[at % kLatent], 3e-6);
  }
}

PREFOLD_TEST(attend_handles_long_contexts) {
  for (const CacheType type : {float16, k16v8}) {
    const Batch batch(test.random, {1, 2, 16}, type, {{9001, 0, 5}, {8200, 8192, 2}, {3, 0, 1}});
    for (const int page_size : {3, 16}) {
      const Paged paged(test, batch, page_size);
      for (const int window : {0, 4096}) {
        test.describe(name_of(type), "page", page_size, "window", window);
        const Table out = paged.attend(test.pool, window);
        for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, window, 1e-6);
      }
    }
  }
}

// Scores in the hundreds overflow exp unless their peak is subtracted, and carry errors in proportion.
PREFOLD_TEST(attend_handles_large_scores) {
  for (const CacheType type : {float32, k16v8}) {
    test.describe(name_of(type));
    const Batch batch(test.random, {1, 2, 16}, type, kMixed, 100);
    const Table out = Paged(test, batch, 16).attend(test.pool, 0);
    for (int row = 0; row < out.count; ++row) check_row(test, batch, out, row, 0, 1e-4);
  }
}

PREFOLD_TEST(attend_spreads_nan_only_to_queries_that_see_it) {
  for (const CacheType type : {float16, k16v8}) {
    constexpr int kSpoiled = 70;
    for (const int column : {8, 16}) {  // the key, then the value
      Batch batch(test.random, {1, 2, 8}, type, {{140, 0, 140}, {90, 64, 30}});
      batch.tokens[0][kSpoiled][column] = kNaN;
      for (const int page_size : {3, 16}) {
        for (const int window : {0, 2, 9}) {
          test.describe(name_of(type), "column", column, "page", page_size, "window", window);
          const Table out = Paged(test, batch, page_size).attend(test.pool, window);
          for (int row = 0; row < out.count; ++row) {
            const int behind = batch.places[row].position - kSpoiled;
            const bool sees = batch.places[row].sequence == 0 && behind >= 0 && (!window || behind < window);
            sees ? test.holds("NaN", std::isnan(out[row][0])) : check_row(test, batch, out, row, window);
          }
        }
      }
    }
  }
}

// Some models' keys have dimensions hundreds of times the others, and their values pass the largest float16.
PREFOLD_TEST(attend_in_integers_bears_outliers) {
  Batch batch(test.random, {1, 2, 128}, k16v8, {{150, 0, 20}}, 3);
  for (int token = 0; token < 150; ++token) {
    float *key = batch.tokens[0][token] + 128, *value = key + 128;
    key[5] += 300;
    for (int d = 0; d < 128; ++d) value[d] *= token % 3 ? 1e5f : 1e-20f;
  }
  test.near("error", relative_error(batch, Paged(test, batch, 16).attend(test.pool, 0)), 0, 0.03);
}

// Equal keys along the query and equal values give the largest sums. The first key takes nearly all the
// weight, or the others' weights are each less than half a step and still count.
PREFOLD_TEST(attend_in_integers_neither_overflows_nor_loses_small_weights) {
  for (const float lead : {0.f, 3.f, 6.5f, 40.f}) {
    for (const float sign : {-1.f, 1.f}) {
      test.describe("lead", lead, "sign", sign);
      Batch batch(test.random, {1, 1, 256}, k16v8, {{200, 0, 200}});
      batch.queries.fill([](int, int) { return 1; });
      batch.tokens[0].fill(
          [&](int token, int column) { return column >= 512 ? sign : sign + (token ? 0 : lead / 16); });
      const Table out = Paged(test, batch, 16).attend(test.pool, 0);
      for (int row = 0; row < out.count; ++row) test.near("output", out[row][0], sign, 0.03);
    }
  }
}

PREFOLD_TEST(attend_in_integers_takes_zeros) {
  Batch batch(test.random, {1, 2, 16}, k16v8, {{70, 0, 70}}, 0);
  batch.tokens[0].fill([](int, int) { return 0; });
  const Table out = Paged(test, batch, 16).attend(test.pool, 0);
  for (int row = 0; row < out.count; ++row) test.equal("output", out[row][0], 0);
}

PREFOLD_TEST(attend_bits_ignore_batch_threads_pages_and_sharing) {
  ThreadPool one(1), five(5);
  for (const auto& [type, capped] :
       {std::pair{float32, false}, {float16, false}, {float16, true}, {k16v8, false}, {k16v8, true}}) {
    Batch batch(test.random, type == float32 ? Heads{2, 1, 40} : Heads{2, 3, 12}, type, kMixed);
    if (capped) {
      batch.soft_cap = 2;
      batch.add_sinks(test.random);
    }
    for (const int window : {0, 70}) {
      const Paged first(test, batch, 16);
      std::vector<Table> alone;
      for (int row = 0; row < batch.queries.count; ++row) {
        alone.push_back(first.attend(one, window, false, row, 1));
        test.holds("finite", std::isfinite(alone[row][0][0]));
      }
      for (const int page_size : {1, 3, 16, 64}) {
        const Paged paged(test, batch, page_size);
        for (const bool share : {false, true}) {
          for (ThreadPool* pool : {&one, &five}) {
            test.describe(name_of(type), "capped", capped, "window", window, "page", page_size, "share",
                          share, "threads", pool->size());
            const Table out = paged.attend(*pool, window, share);
            for (int row = 0; row < out.count; ++row)
              test.same_bits("output", out[row], alone[row][0], out.width);
          }
        }
      }
    }
  }
}

PREFOLD_TEST(extension_matches_in_attention) {
  Test ordinary(*ordinary_of(test.kernels), test.pool);
  for (const Heads heads : {Heads{2, 3, 64}, {1, 1, 40}}) {
    for (const float spread : {0.01f, 8.f}) {  // even weights, and one that takes all
      test.describe(heads.size, spread);
      const Batch batch(test.random, heads, CacheType::k16v8, kMixed, spread);
      const Table out = Paged(test, batch, 16).attend(test.pool, 0);
      const Table expected = Paged(ordinary, batch, 16).attend(test.pool, 0);
      for (int r = 0; r < out.count; ++r) test.same_bits("output", out[r], expected[r], out.width);
    }
  }
}

}  // namespace
}  // namespace prefold::tests
