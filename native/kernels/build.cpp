// Compiled once for each instruction set, with PREFOLD_ISA naming its namespace.
#include "kernels/attention.h"
#include "kernels/attention_integers.h"
#include "kernels/block_floats.h"
#include "kernels/block_integers.h"
#include "kernels/cache_write.h"
#include "kernels/ceiling.h"
#include "kernels/extensions/extension.h"
#include "kernels/linear.h"
#include "kernels/nibble_packing.h"
#include "kernels/row_operations.h"
#include "kernels/sampling.h"
#include "kernels/scan.h"
#include "kernels/screen.h"
#include "kernels/text_attention.h"

namespace prefold::PREFOLD_ISA {
namespace {

namespace isa = PREFOLD_ISA;

class Build final : public Kernels {
 public:
  constexpr explicit Build(bool is_extended) : is_extended_(is_extended) {}

 private:
  const bool is_extended_;

  // For a matrix that is not of blocks.
  template <class Body>
  auto with_packed(const Matrix& matrix, const Body& body) const {
    if constexpr (kHasShortSums) {
      if (matrix.format == Format::int4_short) return body(PackedNibbles(matrix));
    }
    const auto use = [&]<class F>(F) { return body(Packed<F>(matrix)); };
    return is_extended_ ? with_extended_format(matrix.format, use) : with_format(matrix.format, use);
  }

  template <class Body>
  void with_product(const Matrix& matrix, const Body& body) const {
    if (!matrix.blocks) return with_packed(matrix, body);
    if (matrix.format != Format::int8) return body(FloatBlocks(matrix));
    is_extended_ ? body(IntegerBlocks<Extension::Dots>(matrix)) : body(IntegerBlocks<OrdinaryDots>(matrix));
  }

  std::string_view name() const override { return is_extended_ ? Extension::kName : PREFOLD_ISA_NAME; }

  size_t packed_bytes(const Matrix& matrix) const override {
    if (matrix.blocks) return PackedBlocks(matrix).bytes();
    return with_packed(matrix, [](const auto& packed) { return packed.bytes(); });
  }

  void pack(ThreadPool& pool, const Source& source, const Matrix& matrix) const override {
    with_packed(matrix, [&](const auto& packed) { isa::pack(pool, source, packed); });
  }

  void pack(ThreadPool& pool, const BlockSource& source, const Matrix& matrix) const override {
    pack_blocks(pool, source, matrix);
  }

  void dequantise(ThreadPool& pool, const Matrix& matrix, const int32_t* outputs,
                  Rows<float> out) const override {
    const FloatBlocks packed(matrix);
    pool.run(out.count, [&](int row, int) { packed.dequantise(outputs[row], out[row]); });
  }

  void widen(ThreadPool& pool, const Source& source, Rows<float> out) const override {
    pool.run(out.count, [&](int row, int) {
      for (int first = 0; first < out.width; first += kGroup) {
        const int count = std::min(kGroup, out.width - first);
        float values[kGroup];
        widen_group(source.format, source.rows[row], first, count, values);
        std::copy_n(values, count, out[row] + first);
      }
    });
  }

  void linear(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix, Rows<float> out,
              bool accumulate) const override {
    with_product(matrix, [&](const auto& packed) { isa::linear(pool, x, norm, packed, out, accumulate); });
  }

  void linear_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix,
                     int32_t* out) const override {
    with_product(matrix, [&](const auto& packed) { isa::linear_argmax(pool, x, norm, packed, out); });
  }

  int screened_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Matrix& matrix,
                      int32_t* out) const override {
    int settled = 0;
    with_floats(matrix, [&](const auto& exact) {
      settled = isa::screened_argmax(pool, x, norm, exact, Screen(matrix), out);
    });
    return settled;
  }

  size_t screen_bytes(const Matrix& matrix) const override {
    size_t bytes = 0;
    with_floats(matrix, [&](const auto&) { bytes = Screen(matrix).bytes(); });
    return bytes;
  }

  void pack_screen(ThreadPool& pool, const Matrix& matrix) const override {
    const Screen screen(matrix);
    with_floats(matrix, [&](const auto& exact) {
      pool.run(screen.panels, [&](int panel, int) { screen.pack_panel(panel, exact); });
    });
  }

  void gate(ThreadPool& pool, Rows<const float> x, Rows<float> out, bool accumulate) const override {
    isa::gate(pool, x, out, accumulate);
  }

  void write_cache(ThreadPool& pool, const CacheWrite& write, const LayerCache& cache) const override {
    with_slots(cache, [&]<class S>() { isa::write_cache<S>(pool, write, cache); });
  }

  void rotate(ThreadPool& pool, Rows<float> heads, int head_size, Norm norm,
              Rows<const float> angles) const override {
    isa::rotate(pool, heads, head_size, norm, angles);
  }

  void attend(ThreadPool& pool, const Attention& attention, const LayerCache& cache,
              Rows<float> out) const override {
    switch (cache.type) {
      case CacheType::float32:
        return isa::attend<FloatAttention<float>>(pool, attention, cache, out);
      case CacheType::float16:
        return isa::attend<FloatAttention<Half>>(pool, attention, cache, out);
      case CacheType::k16v8:
        if (is_extended_) return isa::attend<IntegerAttention<Extension::Dots>>(pool, attention, cache, out);
        return isa::attend<IntegerAttention<OrdinaryDots>>(pool, attention, cache, out);
    }
  }

  void attend_texts(ThreadPool& pool, const TextAttention& attention, Rows<float> out) const override {
    isa::attend_texts(pool, attention, out);
  }

  void normalise(ThreadPool& pool, Rows<const float> x, Norm norm, const float* bias, Rows<float> out,
                 bool accumulate) const override {
    isa::normalise(pool, x, norm, bias, out, accumulate);
  }

  void activate(ThreadPool& pool, Rows<float> x, Activation activation, bool gated) const override {
    isa::activate(pool, x, activation, gated);
  }

  void convolve(ThreadPool& pool, const Convolution& convolution, const States& states) const override {
    isa::convolve(pool, convolution, states);
  }

  void scan(ThreadPool& pool, const Scan& scan, const States& states, Rows<float> out) const override {
    scan.strengths.data ? isa::scan<true>(pool, scan, states, out)
                        : isa::scan<false>(pool, scan, states, out);
  }

  void sample(ThreadPool& pool, Rows<const float> logits, const Draw* draws,
              const Choices& out) const override {
    isa::sample(pool, logits, draws, out);
  }

  int64_t multiply_only(Format format, int64_t rounds) const override {
    const bool extends = is_extended_ && format >= Format::int16 && format <= Format::int4;
    return extends ? Extension::multiply_only(format, rounds) : isa::multiply_only(format, rounds);
  }

  void read_only(std::span<const std::byte> bytes) const override { isa::read_only(bytes); }
};

constinit const Build kOrdinary(false), kExtended(true);

}  // namespace

const Kernels* kernels() { return &kOrdinary; }
const Kernels* extended_kernels() { return &kExtended; }

}  // namespace prefold::PREFOLD_ISA
