// The product of a quantised matrix with float inputs. Each sum runs as a float32 matrix's does.
#pragma once

#include "kernels/block_reader.h"

namespace prefold::PREFOLD_ISA {

// Dequantises a stretch, and multiplies it as a float32 matrix.
struct FloatBlocks : BlockReader {
  using F = FloatFormat<float>;
  static constexpr int kStretch = std::clamp<int>(kWidenedBytes / sizeof(F::Weights), 1, kSlabGroups);
  F format{};

  using BlockReader::BlockReader;

  PREFOLD_NOINLINE void multiply(int panel, const Tiles<F>& band) const {
    const int bytes = static_cast<int>(bytes_of(kSlabGroups)) / kSlabGroups;
    for_stretches(panel, [&](const Stretch& stretch) {
      const int group = stretch.group, count = stretch.groups, within = group % kSlabGroups;
      const std::byte* next = slab(panel, std::min(group - within + kSlabGroups, groups)) + within * bytes;
      if (band.rows <= kFewRows) {
        const Prefetcher ahead(reinterpret_cast<uintptr_t>(next), bytes, kGroup / kStep);
        return with_constant<kFewRows>(band.rows, [&](auto rows) {
          multiply_few<rows()>(stretch, band.inputs + group, band.sums, ahead);
        });
      }
      alignas(Floats) F::Weights weights[kStretch];
      widen_weights(stretch, weights);
      band.for_each(group, count, next, bytes, [&](auto rows, auto* x, Floats* sums, auto ahead) {
        F::multiply<rows()>(x, weights, count, sums, ahead);
      });
    });
  }

  void dequantise(int output, float* out) const {
    for_stretches(output / kPanel, [&](const Stretch& stretch) {
      alignas(Floats) F::Weights weights[kStretch];
      widen_weights(stretch, weights);
      for (int k = 0, place = stretch.group * kGroup; k < stretch.groups * kGroup && place < places;
           ++k, ++place) {
        if (const int input = order ? order[place] : place; input >= 0)
          out[input] = weights[k / kGroup].values[k % kGroup][output % kPanel];
      }
    });
  }

 private:
  struct Stretch {
    int group, groups;
    const ByteRun* runs;
    const PanelFloats *scales, *offsets;
  };

  template <class Body>
  void for_stretches(int panel, const Body& body) const {
    SpanScales<kSlabGroups> spans{};
    ByteRun runs[kStretch * kGroupRuns];
    for (int group = 0; group < groups; group += kStretch) {
      const int within = group % kSlabGroups, count = std::min(kStretch, groups - group);
      const std::byte* from = slab(panel, group - within);
      if (within == 0) widen_scales(from, spans.scales, spans.offsets);
      widen_codes(from + header_bytes + within * group_bytes, count, runs);
      const int first = within * kGroup / span;
      body(Stretch{group, count, runs, spans.scales + first, spans.offsets + first});
    }
  }

  // Calls use(group, place in it, vector, weights) for a stretch's places in order.
  template <class Use>
  PREFOLD_INLINE void for_weights(const Stretch stretch, Prefetcher* next, const Use& use) const {
    const int shift = std::countr_zero(static_cast<unsigned>(span));
    const auto walk = [&](int flip, const auto& level) PREFOLD_INLINE_LAMBDA {
      const auto* steps = reinterpret_cast<const uint32_t (*)[kPanel]>(stretch.runs);
      for (int group = 0; group < stretch.groups; ++group) {
        if (next) next->begin_group();
        for (int place = 0; place < kGroup; place += kStep, ++steps) {
          if (next) next->advance();
          const int index = (group * kGroup + place) >> shift;
          Bits bytes[kTileVectors];
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) bytes[v] = read<Bits>(*steps + v * kLanes) ^ each_byte(flip);
          PREFOLD_UNROLL
          for (int k = 0; k < kStep; ++k) {
            PREFOLD_UNROLL
            for (int v = 0; v < kTileVectors; ++v)
              use(group, place + k, v,
                  fma(level(bytes[v] >> 8 * k), stretch.scales[index][v], stretch.offsets[index][v]));
          }
        }
      }
    };
    if (blocks.levels.kind == Levels::e4m3) return walk(0, [](Bits bytes) { return from_e4m3(bytes); });
    // Signed bytes are made unsigned, which a mask can widen.
    const int flip = small ? 0 : 128 ^ kByteOffset;
    const auto zero = static_cast<float>(centre + flip - base);
    walk(flip, [zero](Bits bytes) { return __builtin_convertvector(as<Ints>(bytes & 255), Floats) - zero; });
  }

  PREFOLD_NOINLINE void widen_weights(const Stretch& stretch, F::Weights* out) const {
    for_weights(stretch, nullptr, [out](int group, int place, int v, Floats weights) {
      store(out[group].values[place] + v * kLanes, weights);
    });
  }

  template <int kCount>
  PREFOLD_NOINLINE void multiply_few(const Stretch& stretch, const F::Inputs* inputs, Floats* totals,
                                     Prefetcher next) const {
    Floats sums[kCount * kTileVectors];
    PREFOLD_UNROLL
    for (int i = 0; i < kCount * kTileVectors; ++i) sums[i] = totals[i];
    for_weights(stretch, &next, [&](int group, int place, int v, Floats weights) PREFOLD_INLINE_LAMBDA {
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        Floats& sum = sums[r * kTileVectors + v];
        sum = fma(splat(inputs[group].values[r][place]), weights, sum);
        keep_in_order(sum);
      }
    });
    PREFOLD_UNROLL
    for (int i = 0; i < kCount * kTileVectors; ++i) totals[i] = sums[i];
  }
};

}  // namespace prefold::PREFOLD_ISA
