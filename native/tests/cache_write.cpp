// Tests of the kernel that applies RoPE and writes the KV cache.
#include "tests/caches.h"

namespace prefold::tests {
namespace {

constexpr int kQueryHeads = 4, kKeyHeads = 2, kSlots = 77, kTokens = 37;

void check_rotation(Test& test, const float* actual, const float* before, int size, Norm norm,
                    const float* angles, int rotated) {
  const auto x = normed(before, size, norm);
  for (int d = rotated; d < size; ++d)
    test.near("not rotated", actual[d], x[d], norm.weight ? 8 * kRoundoff * std::abs(x[d]) : 0);
  for (int d = 0, half = rotated / 2; d < half; ++d) {
    const double a = x[d], b = x[half + d], cosine = angles[d], sine = angles[half + d];
    const double bound = 8 * kRoundoff * (std::abs(a) + std::abs(b));
    test.near("first half", actual[d], a * cosine - b * sine, bound);
    test.near("second half", actual[half + d], b * cosine + a * sine, bound);
  }
}

void check_write(Test& test, int size, int rotated, CacheType type, bool norms, bool norms_values = false) {
  test.describe("head size", size, "rotated", rotated, name_of(type), "norms", norms, norms_values);
  const Table before(kTokens, (kQueryHeads + 2 * kKeyHeads) * size, test.random),
      scales(3, size, test.random);
  const Norm query_norm = norms ? Norm{scales[0], 0.01f} : Norm{},
             key_norm = norms ? Norm{scales[1], 0.1f} : Norm{},
             value_norm = norms_values ? Norm{scales[2], 0.3f} : Norm{};
  Table qkv = before, angles(kTokens, rotated);
  angles.fill([&](int, int) { return test.random.between(-1, 1); });
  auto slots = test.random.permutation(kSlots);
  slots[3] = -1;
  slots[20] = std::numeric_limits<int32_t>::min();
  // Two copies of a slot written in this call, and an empty slot over a written one.
  const std::vector<int32_t> from = {slots[0], slots[0], slots[36], slots[50]};
  const std::vector<int32_t> to = {slots[40], slots[41], slots[42], slots[1]};
  const OwnedCache cache(kSlots, kKeyHeads, size, type);
  test.kernels.write_cache(test.pool,
                           {qkv.out(), angles.in(), query_norm, key_norm, slots.data(), from, to, value_norm},
                           cache.view);

  std::vector<int> token_in(kSlots, -1);
  for (int token = 0; token < kTokens; ++token) {
    for (int head = 0; head < kQueryHeads + kKeyHeads; ++head) {
      check_rotation(test, qkv[token] + head * size, before[token] + head * size, size,
                     head < kQueryHeads ? query_norm : key_norm, angles[token], rotated);
    }
    const int values = (kQueryHeads + kKeyHeads) * size;
    if (norms_values) {
      for (int first = values; first < qkv.width; first += size)
        check_rotation(test, qkv[token] + first, before[token] + first, size, value_norm, nullptr, 0);
    } else {
      test.same_bits("values", qkv[token] + values, before[token] + values, kKeyHeads * size);
    }
    if (slots[token] >= 0) token_in[slots[token]] = token;
  }
  test.gaps_untouched(qkv);
  for (size_t i = 0; i < from.size(); ++i) token_in[to[i]] = token_in[from[i]];

  for (int slot = 0; slot < kSlots; ++slot) {
    for (int head = 0; head < kKeyHeads; ++head) {
      const auto expected = [&](int first_head, int d) {
        const bool empty = token_in[slot] < 0 || d >= size;
        return empty ? 0 : cache.rounded(qkv[token_in[slot]][(first_head + head) * size + d]);
      };
      double length = 0, peak = 0;
      for (int d = 0; type == k16v8 && d < size; ++d) {
        length = std::hypot(length, expected(kQueryHeads, d));
        peak = std::max(peak, std::abs(expected(kQueryHeads + kKeyHeads, d)));
      }
      for (int d = 0; d < cache.view.width(); ++d) {
        test.near("stored key", cache.key(slot, head, d), expected(kQueryHeads, d), 0.51 * length / 32767);
        test.near("stored value", cache.value(slot, head, d), expected(kQueryHeads + kKeyHeads, d),
                  0.501 * peak / 127);
      }
    }
  }
}

PREFOLD_TEST(write_cache_matches_reference) {
  for (const int size : {2, 6, 24, 64, 130}) {
    for (const CacheType type : {float32, float16, k16v8}) {
      for (const bool norms : {false, true}) check_write(test, size, size, type, norms);
    }
  }
}

PREFOLD_TEST(write_cache_rotates_part_of_a_head) {
  for (const auto& [size, rotated] : {std::pair{6, 0}, {6, 2}, {24, 18}, {256, 64}}) {
    for (const bool norms : {false, true}) check_write(test, size, rotated, float16, norms);
  }
}

PREFOLD_TEST(write_cache_normalises_values) {
  for (const int size : {6, 512}) {
    for (const CacheType type : {float32, float16, k16v8}) check_write(test, size, size, type, true, true);
  }
}

PREFOLD_TEST(rotate_gives_the_bits_of_write_cache) {
  constexpr int kSize = 40;
  const Table angles(kTokens, 22, test.random), scales(1, kSize, test.random);
  const Table before(kTokens, (kQueryHeads + 2) * kSize, test.random);
  Table written = before, rotated = before;
  const auto slots = test.random.permutation(kTokens);
  const Norm norm{scales[0], 1e-6f};
  const OwnedCache cache(kTokens, 1, kSize, float32);
  test.kernels.write_cache(test.pool, {written.out(), angles.in(), norm, norm, slots.data(), {}, {}},
                           cache.view);
  Rows<float> queries = rotated.out();
  queries.width = kQueryHeads * kSize;
  test.kernels.rotate(test.pool, queries, kSize, norm, angles.in());
  for (int token = 0; token < kTokens; ++token) {
    test.same_bits("queries", rotated[token], written[token], queries.width);
    test.same_bits("past them", rotated[token] + queries.width, before[token] + queries.width, 2 * kSize);
  }
}

// Quarter steps give exact values, ties and near misses, from below the subnormals to beyond the largest.
PREFOLD_TEST(write_cache_rounds_to_the_nearest_half) {
  constexpr int kSize = 32, kExponents = 46;
  Table qkv(kExponents, 3 * kSize);
  qkv.fill([](int row, int column) {
    const int step = column % 16;
    return std::ldexp((step < 8 ? 1024 : 2044) + step * 0.25, row - 38) * (column % kSize < 16 ? 1 : -1);
  });
  qkv[0][2 * kSize] = kInfinity;
  qkv[0][2 * kSize + 1] = kNaN;
  const auto slots = test.random.permutation(kExponents);
  const OwnedCache cache(kExponents, 1, kSize, float16);
  cache.store(test, qkv, slots);
  for (int row = 0; row < kExponents; ++row) {
    for (int d = 0; d < kSize; ++d) {
      const double given = qkv[row][2 * kSize + d], stored = cache.value(slots[row], 0, d);
      std::isnan(given) ? test.holds("NaN", std::isnan(stored))
                        : test.equal("value", stored, round_to_half(given));
    }
  }
}

PREFOLD_TEST(write_cache_bits_ignore_batch_and_threads) {
  constexpr int kSize = 40;
  ThreadPool one(1), five(5);
  const Table angles(kTokens, kSize, test.random), scales(1, kSize, test.random);
  Table together(kTokens, 3 * kSize, test.random), alone = together;
  const auto slots = test.random.permutation(kTokens);
  const Norm norm{scales[0], 1e-6f};
  const OwnedCache cache(kTokens, 1, kSize, float32);
  test.kernels.write_cache(five, {together.out(), angles.in(), norm, norm, slots.data(), {}, {}}, cache.view);
  for (int token = 0; token < kTokens; ++token) {
    const Rows<float> row{alone[token], 1, alone.width, 0};
    test.kernels.write_cache(one, {row, angles.in(token, 1), norm, norm, &slots[token], {}, {}}, cache.view);
    test.same_bits("rotated", alone[token], together[token], alone.width);
  }
}

}  // namespace
}  // namespace prefold::tests
