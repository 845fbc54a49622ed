#include "runtime/extensions.h"

#include <numeric>
#include <random>

namespace prefold {
namespace {

// Whole and partial groups, panels and tiles of every extension, alone and in a band.
constexpr int kInputs = 200, kOutputs = 70, kHeights[] = {1, 2, 3, 4, 5, 6, 7, 11, 37}, kMostRows = 37;

// The first two rows are all of one size, and give the largest sums.
std::vector<float> random_rows(int rows, std::minstd_rand& random) {
  std::vector<float> numbers(rows * kInputs, 1);
  for (int i = kInputs; i < rows * kInputs; ++i)
    numbers[i] = i < 2 * kInputs ? -1 : static_cast<float>(random() % 20001) / 10000 - 1;
  return numbers;
}

std::vector<float> products(const Kernels& kernels, ThreadPool& pool) {
  std::minstd_rand random;
  const auto weights = random_rows(kOutputs, random), inputs = random_rows(kMostRows, random);
  std::vector<const void*> rows;
  std::vector<BlockRow> block_rows;  // whose codes are the bytes of the weights
  for (int output = 0; output < kOutputs; ++output) {
    rows.push_back(&weights[output * kInputs]);
    block_rows.push_back({static_cast<const uint8_t*>(rows.back()), {}, {}});
  }

  std::vector<float> results;
  const auto multiply = [&](Matrix matrix, const auto& source) {
    const Region memory(kernels.packed_bytes(matrix));
    matrix.packed = memory.data();
    kernels.pack(pool, source, matrix);
    for (const int height : kHeights) {
      results.resize(results.size() + height * kOutputs);
      const Rows<float> out{&results[results.size() - height * kOutputs], height, kOutputs, kOutputs};
      kernels.linear(pool, {inputs.data(), height, kInputs, kInputs}, {}, matrix, out, false);
    }
  };
  for (const Format format : {Format::int16, Format::int8, Format::int4})
    multiply({format, kInputs, kOutputs, false}, Source{Format::float32, rows, nullptr});
  const Blocks bytes{{Levels::integers, 8, 128}, 32, {}, {}, false};
  multiply({Format::int8, kInputs, kOutputs, false, bytes}, BlockSource{block_rows, nullptr, nullptr});
  return results;
}

// One sequence on one page, with a head each of queries, keys and values.
std::vector<float> attention(const Kernels& kernels, ThreadPool& pool) {
  constexpr int kSize = 64, kSlots = 64;
  std::minstd_rand random;
  auto qkv = random_rows(kMostRows, random);
  std::vector<int32_t> positions(kMostRows), zeros(kMostRows);
  std::iota(positions.begin(), positions.end(), 0);

  LayerCache cache{nullptr, CacheType::k16v8, 1, kSize};
  const Region memory(kSlots * cache.head_bytes());
  cache.data = memory.data();
  kernels.write_cache(
      pool, {{qkv.data(), kMostRows, 3 * kSize, kInputs}, {}, {}, {}, positions.data(), {}, {}}, cache);
  std::vector<float> results(kMostRows * kSize);
  const Rows<const float> queries{qkv.data(), kMostRows, kSize, kInputs};
  kernels.attend(pool, {queries, positions.data(), nullptr, zeros.data(), zeros.data(), kSlots, 1, true},
                 cache, {results.data(), kMostRows, kSize, kSize});
  return results;
}

}  // namespace

bool Extension::passes_check() const {
  ThreadPool pool(1);
  const auto agrees = [&](const auto& compute) {
    return compute(*kernels, pool) == compute(*ordinary, pool);
  };
  return agrees(products) && agrees(attention);
}

}  // namespace prefold
