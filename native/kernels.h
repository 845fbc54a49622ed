// The interface of the CPU kernels. Every instruction set implements `Kernels` from the same source.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/thread_pool.h"

namespace prefold {

struct Half {
  uint16_t bits;
};

// The first three hold a checkpoint's numbers as they are; the others round them. The last two differ
// from int8 and int4 only on an instruction set where sums of 16 bits make the product faster.
enum class Format { float32, float16, bfloat16, int16, int8, int4, int8_short, int4_short };

template <class T>
struct Rows {
  T* data;
  int count;
  int width;
  ptrdiff_t stride;

  T* operator[](ptrdiff_t row) const { return data + row * stride; }
};

// RMS norm. A null weight means no norm.
struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// A checkpoint's matrix, one pointer for each output. A gated one lists the gates, then as many values.
struct Source {
  Format format;
  std::span<const void* const> rows;
  const float* bias;
};

// The numbers that a quantised matrix's codes stand for. `levels_of` finds their kind.
struct Levels {
  enum Kind { integers, table, e4m3 } kind;
  int bits;
  int zero = 0;                         // of integers: the code that stands for 0
  std::array<int8_t, 16> entries = {};  // of a table: each level, in units
  float unit = 1;
};

enum class Number { none, float32, float16, bfloat16, e4m3, e8m0, int16, int8, uint8 };

constexpr int size_of(Number type) {
  constexpr int kSizes[] = {0, 4, 2, 2, 1, 1, 2, 1, 1};
  return kSizes[static_cast<int>(type)];
}

// A block's scale or offset is its value, times any factor that `span` blocks share.
struct ScaleTypes {
  Number values = Number::none, factors = Number::none;
  int span = 1;
};

// The layout of `QuantisedBlocks` in Python: each weight is levels[code] * scale + offset.
struct Blocks {
  Levels levels;
  int size;
  ScaleTypes scales, offsets;
  bool reordered;
};

// One output of a quantised matrix. Its codes are a stream of bits, lowest first.
struct BlockRow {
  struct Scales {
    const uint8_t *values, *factors;
  };
  const uint8_t* codes;
  Scales scales, offsets;
};

struct BlockSource {
  std::span<const BlockRow> rows;  // in the order of a `Source`'s
  const int32_t* order;            // if reordered: the input that each column of codes multiplies
  const float* bias;
};

struct Matrix {
  Format format;  // with blocks it is only that of the inputs: float32, or int8 unless the levels are e4m3
  int inputs;
  int outputs;  // after gating
  bool gated;   // the product is silu(gate) * value
  std::optional<Blocks> blocks = {};
  std::byte* packed = nullptr;
  std::byte* screen = nullptr;  // see kernels/screen.h
};

// Slots are stored in blocks of 16, whatever the page size. kernels/cache_slots.h lays a block out.
constexpr int kBlockSlots = 16;

// k16v8 holds integers, which attention multiplies as they are: 16 bits for a key, and 8 for a value.
enum class CacheType { float32, float16, k16v8 };

struct LayerCache {
  void* data;
  CacheType type;
  int heads;
  int head_size;
  // For MLA: the cache is plain rows of floats. Every head's key is the whole row, and its value this much of
  // it.
  int latent = 0;

  int value_size() const { return latent ? latent : head_size; }

  // Padded so that a value is a whole number of vectors on every instruction set.
  int width() const { return (head_size + 15) / 16 * 16; }

  // Of one head of one slot: its key, its value, and in integers a scale for each.
  ptrdiff_t head_bytes() const {
    if (type == CacheType::k16v8) return 3 * width() + 2 * sizeof(float);
    return 2 * width() * (type == CacheType::float16 ? sizeof(Half) : sizeof(float));
  }

  std::byte* block(int index, int head) const {
    return static_cast<std::byte*>(data) + (ptrdiff_t{index} * heads + head) * kBlockSlots * head_bytes();
  }
};

struct CacheWrite {
  Rows<float> qkv;           // queries, keys and values side by side; rotated in place
  Rows<const float> angles;  // for each token its cosines, then its sines. That much of a head rotates
  Norm query_norm, key_norm;
  const int32_t* slots;  // a negative slot is padding
  std::span<const int32_t> copy_from, copy_to;
  Norm value_norm = {};
};

struct Attention {
  Rows<const float> queries;
  const int32_t* positions;     // for each query, the last key that it sees
  const int32_t* first_keys;    // and the first. Null if all see from the start
  const int32_t* table_starts;  // for each query, where its sequence's page table begins in `pages`
  const int32_t* pages;
  int page_size;
  float scale;
  bool share_prefixes;
  float soft_cap = 0;            // a scaled score becomes soft_cap * tanh(score / soft_cap). 0 is off
  const float* sinks = nullptr;  // for each query head, a score that joins the softmax and has no value
};

// Attention both ways within each of several texts, whose tokens follow each other.
struct TextAttention {
  Rows<const float> qkv;  // queries, keys and values side by side
  std::span<const int32_t> lengths;
  int heads, kv_heads, head_size;
  float scale;
  int radius;  // a query sees the keys that are at most this far from it
  // Added to the scaled scores: for each head, by the key's position less the query's, with 0 in the middle.
  Rows<const float> bias = {};
};

enum class Activation { gelu, gelu_tanh, relu, silu };

// Tokens that take a recurrent layer from one slot's state to another's, as `RecurrentSpan` in Python.
struct Span {
  int32_t first, end, source, target;
};

constexpr int32_t kNoState = -1;

// A kernel's states, with a row for each slot. The order within a row is the instruction set's own.
struct States {
  Rows<float> slots;
  std::span<const Span> spans;
};

// See `Recurrence.convolve`. A state is (taps - 1) * channels numbers.
struct Convolution {
  Rows<float> x;  // replaced by the result
  Rows<const float> taps;
  const float* bias;
  Rows<const float> input_gates = {}, output_gates = {};
};

// See `Recurrence.gated_delta` and `Recurrence.mamba2`. A state is key size * values.width numbers.
struct Scan {
  Rows<float> queries, keys;  // Gated DeltaNet scales them in place
  Rows<const float> values, steps, gate;
  int key_heads;
  const float *rates, *step_bias;
  float least_step, most_step;
  Norm norm;
  Rows<const float> strengths;  // this and the next are only Gated DeltaNet's
  float length_epsilon;
  const float* skip;  // only Mamba-2's

  int heads() const { return steps.width; }
  int key_size() const { return keys.width / key_heads; }
  int value_size() const { return values.width / heads(); }
};

struct Draw {
  float temperature;
  int top_k;  // 0 is off
  float top_p, min_p, repetition_penalty;
  double uniform;
  std::span<const int32_t> seen;
  std::string_view allowed = {};  // a bit for each token, lowest first, in words of 32. Empty allows all
  bool processed = false;         // report logprobs after the penalty, temperature and cut-offs
};

// The token of a row whose logits are not all finite, with logprobs of NaN. With -inf, it pads a top list.
constexpr int32_t kNoToken = -1;

struct Choices {
  int32_t* tokens;
  float* logprobs;
  Rows<int32_t> top_tokens;
  Rows<float> top_logprobs;
};

class Kernels {
 public:
  virtual std::string_view name() const = 0;
  virtual size_t packed_bytes(const Matrix& matrix) const = 0;
  virtual void pack(ThreadPool& pool, const Source& source, const Matrix& matrix) const = 0;
  virtual void pack(ThreadPool& pool, const BlockSource& source, const Matrix& matrix) const = 0;
  // The weights of these outputs of a matrix that has blocks and no gate.
  virtual void dequantise(ThreadPool& pool, const Matrix& matrix, const int32_t* outputs,
                          Rows<float> out) const = 0;
  virtual void widen(ThreadPool& pool, const Source& source, Rows<float> out) const = 0;
  // out = norm(x) matrix^T, or out += the same.
  virtual void linear(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix, Rows<float> out,
                      bool accumulate) const = 0;
  // The first largest column of each row of that product, which is never stored.
  virtual void linear_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix,
                             int32_t* out) const = 0;
  // The same, sooner, for a matrix whose screen is packed. Returns how many rows the screen settled.
  virtual int screened_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix,
                              int32_t* out) const = 0;
  // 0 unless the matrix is of plain floats, with no gate.
  virtual size_t screen_bytes(const Matrix& matrix) const = 0;
  virtual void pack_screen(ThreadPool& pool, const Matrix& matrix) const = 0;
  // out = silu(x's first half) * its second half, or out += the same.
  virtual void gate(ThreadPool& pool, Rows<const float> x, Rows<float> out, bool accumulate) const = 0;
  // Applies QK norm and RoPE, writes the KV cache, then copies slots.
  virtual void write_cache(ThreadPool& pool, const CacheWrite& write, const LayerCache& cache) const = 0;
  // Applies the norm and RoPE to each head in place, as `write_cache` does to its queries.
  virtual void rotate(ThreadPool& pool, Rows<float> heads, int head_size, Norm norm,
                      Rows<const float> angles) const = 0;
  virtual void attend(ThreadPool& pool, const Attention& attention, const LayerCache& cache,
                      Rows<float> out) const = 0;
  virtual void attend_texts(ThreadPool& pool, const TextAttention& attention, Rows<float> out) const = 0;
  // out = norm(x), or out += the same. With a bias it is a layer norm.
  virtual void normalise(ThreadPool& pool, Rows<const float> x, Norm norm, const float* bias, Rows<float> out,
                         bool accumulate) const = 0;
  // In place. If gated, a row's first half becomes its activation times the second half.
  virtual void activate(ThreadPool& pool, Rows<float> x, Activation activation, bool gated) const = 0;
  virtual void convolve(ThreadPool& pool, const Convolution& convolution, const States& states) const = 0;
  virtual void scan(ThreadPool& pool, const Scan& scan, const States& states, Rows<float> out) const = 0;
  virtual void sample(ThreadPool& pool, Rows<const float> logits, const Draw* draws,
                      const Choices& out) const = 0;
  // Measure one thread's peak rates of arithmetic and of reading. The first returns the operations it did.
  virtual int64_t multiply_only(Format format, int64_t rounds) const = 0;
  virtual void read_only(std::span<const std::byte> bytes) const = 0;

 protected:
  ~Kernels() = default;
};

// The builds that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace prefold
