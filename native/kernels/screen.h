// A screen is a coarse copy of a float matrix in bytes, with a bound on its error. It rules out nearly every
// column of an argmax, so that only the others are computed exactly. The result is that of `linear_argmax`.
#pragma once

#include <memory>
#include <vector>

#include "kernels/linear.h"

namespace prefold::PREFOLD_ISA {

PREFOLD_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// The squared lengths of a vector in each lane, and of what rounding took from it.
struct Squares {
  Floats values{}, errors{};

  // The least length covers every square and product that underflows. NaN gives infinity.
  static Floats length(Floats squares) { return min(square_root(squares) + 0x1p-40f, splat(kInfinity)); }
};

// A whole group is summed by `dot_small`, which may keep two halves of 16 bits. A half's sum is at most the
// product of the lengths of its 32 weights and inputs, so those are limited. Rounding adds at most 2.83 to
// each, and 152.83 * 213.83 is below 2^15. The weights' offset may wrap a sum, since it is taken off again.
struct ScreenFormat {
  struct Limits {
    float peak, half_length;
  };
  static constexpr Limits kWeightLimits{63, 150}, kInputLimits{127, 211};
  static constexpr int kRows = kIntegerTileRows, kDepth = 4, kSteps = kGroup / kDepth, kOffset = 64;

  struct Weights {
    uint8_t codes[kSteps][kPanel][kDepth];
    float scales[kPanel];
  };
  struct Inputs {
    int8_t codes[kRows][kGroup];
    float scales[kRows];
    int32_t starts[kRows];  // cancels the weights' offset
  };

  static constexpr int half_of(int input) { return input % kDepth / 2; }

  // Rounds a group in each lane, and returns the scales.
  static Floats round(const Floats* values, Limits limits, Ints* codes, Squares& squares) {
    Floats peaks{}, halves[2] = {}, errors{};
    PREFOLD_UNROLL
    for (int k = 0; k < kGroup; ++k) {
      peaks = max(peaks, abs(values[k]));
      halves[half_of(k)] = fma(values[k], values[k], halves[half_of(k)]);
    }
    const Floats longest = square_root(max(halves[0], halves[1]));
    const Floats scales = max(max(peaks / limits.peak, longest / limits.half_length), splat(0x1p-50f));
    const Floats factors = 1.f / scales;
    for (int k = 0; k < kGroup; ++k) {
      codes[k] = nearest(values[k] * factors);
      const Floats error = values[k] - __builtin_convertvector(codes[k], Floats) * scales;
      errors = fma(error, error, errors);
    }
    squares.values += halves[0] + halves[1];
    squares.errors += errors;
    return scales;
  }

  static void pack_weights(const Floats* values, int vector, Weights& out, Squares& squares) {
    Ints codes[kGroup];
    store(out.scales + vector * kLanes, round(values, kWeightLimits, codes, squares));
    for (int step = 0; step < kSteps; ++step) {
      Bits bytes{};
      for (int i = 0; i < kDepth; ++i) bytes |= (as<Bits>(codes[step * kDepth + i]) + kOffset) << 8 * i;
      write(out.codes[step][vector * kLanes], bytes);
    }
  }

  // Every lane holds the same group.
  static float round_inputs(const float* values, Ints* codes, Squares& squares) {
    Floats copies[kGroup];
    for (int k = 0; k < kGroup; ++k) copies[k] = splat(values[k]);
    return round(copies, kInputLimits, codes, squares)[0];
  }

  static void pack_inputs(const Floats* vectors, int row, Inputs& out) {
    float values[kGroup];
    std::memcpy(values, vectors, sizeof values);
    Ints codes[kGroup];
    Squares unused;
    out.scales[row] = round_inputs(values, codes, unused);
    int32_t starts[2] = {};
    for (int k = 0; k < kGroup; ++k) {
      out.codes[row][k] = static_cast<int8_t>(codes[k][0]);
      starts[half_of(k)] -= kOffset * out.codes[row][k];
    }
    out.starts[row] = kHasShortSums ? (starts[0] & 0xffff) | starts[1] << 16 : starts[0] + starts[1];
  }

  template <int kCount>
  PREFOLD_NOINLINE static void multiply(const Inputs* inputs, const Weights* weights, int groups,
                                        Floats* totals, Prefetcher next) {
    for (int group = 0; group < groups; ++group) {
      const Inputs& tile = inputs[group];
      next.begin_group();
      Ints sums[kCount][kTileVectors];
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat(tile.starts[r]);
      }
      PREFOLD_UNROLL  // in a loop, GCC copies or spills the sums
          for (int step = 0; step < kSteps; ++step) {
        next.advance();
        Ints w[kTileVectors];
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) w[v] = read<Ints>(weights[group].codes[step][v * kLanes]);
        PREFOLD_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const Ints x = splat(read<int32_t>(tile.codes[r] + step * kDepth));
          PREFOLD_UNROLL
          for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = dot_small(sums[r][v], w[v], x);
            keep_in_order(sums[r][v]);
          }
        }
      }
      asm volatile("" ::: "memory");  // or GCC keeps the totals in registers, and spills
      PREFOLD_UNROLL
      for (int r = 0; r < kCount; ++r) {
        PREFOLD_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const Floats scales = load(weights[group].scales + v * kLanes) * tile.scales[r];
          Floats& total = totals[r * kTileVectors + v];
          total = fma(__builtin_convertvector(widen_small(sums[r][v]), Floats), scales, total);
        }
      }
    }
  }
};

// The packed bytes, and then `Sizes` for each panel.
struct Screen : Packed<ScreenFormat> {
  // The most in any column of a panel.
  struct Sizes {
    float length;  // of its weights, exact or rounded
    float error;   // the length of their difference
    float bias;
  };

  explicit Screen(const Matrix& matrix) : Packed(matrix) { start = matrix.screen; }

  size_t bytes() const { return Packed::bytes() + sizeof(Sizes) * panels; }
  Sizes* sizes() const { return reinterpret_cast<Sizes*>(start + Packed::bytes()); }

  template <class F>
  void pack_panel(int panel, const Packed<F>& exact) const {
    Floats lengths{}, errors{}, biases{};
    for (int v = 0; v < kTileVectors; ++v) {
      Squares squares;
      for (int group = 0; group < groups; ++group) {
        Floats values[kGroup];
        for (int k = 0; k < kGroup; ++k) values[k] = F::widen(exact.weights(panel)[group].values[k], v);
        ScreenFormat::pack_weights(values, v, weights(panel)[group], squares);
      }
      const Floats own_biases = load(exact.bias(panel) + v * kLanes), error = Squares::length(squares.errors);
      store(bias(panel) + v * kLanes, own_biases);
      lengths = max(lengths, Squares::length(squares.values) + error);
      errors = max(errors, error);
      biases = max(biases, min(abs(own_biases), splat(kInfinity)));
    }
    sizes()[panel] = {max_of(lengths), max_of(errors), max_of(biases)};
  }

  // Raises a row's largest rounded product in each panel to a ceiling, which no exact one exceeds. The
  // ceiling is infinite unless they are all sure to be finite.
  //
  // With x' and w' rounded, x.w - x'.w' = x.(w - w') + (x - x').w', and neither term exceeds the product of
  // its lengths. Float rounding, in both products and in the lengths, adds under 8 roundoffs an input.
  void raise_to_ceilings(const Squares& row, float* peaks) const {
    const float length = Squares::length(row.values)[0], error = Squares::length(row.errors)[0];
    const float roundoff = 8 * 0x1p-24f * kGroup * static_cast<float>(groups);
    for (int panel = 0; panel < panels; ++panel) {
      const Sizes weights = sizes()[panel];
      const float most = length * weights.length + weights.bias;
      const float margin = length * weights.error + error * weights.length + roundoff * most;
      peaks[panel] = most < 0x1p100f ? peaks[panel] + margin : kInfinity;
    }
  }
};

// One row's argmax, from its ceilings. A row alone is multiplied several times as slowly as in a band, so
// there is no result if many panels are left.
template <class F>
std::optional<int32_t> find_leader(const Packed<F>& exact, const typename F::Inputs* row,
                                   const float* ceilings) {
  Leader leader;
  const auto compute = [&](int panel) {
    Floats sums[kTileVectors];
    std::memcpy(sums, exact.bias(panel), sizeof sums);
    exact.multiply(panel, {row, 1, exact.groups, sums});
    leader.offer_panel(panel, sums, exact.outputs);
  };
  const auto can_win = [&](float ceiling) { return ceiling >= leader.value; };

  const auto likeliest = static_cast<int>(std::max_element(ceilings, ceilings + exact.panels) - ceilings);
  compute(likeliest);
  if (std::count_if(ceilings, ceilings + exact.panels, can_win) > ceil_div(exact.panels, 8)) return {};
  for (int panel = 0; panel < exact.panels; ++panel) {
    if (panel != likeliest && can_win(ceilings[panel])) compute(panel);
  }
  return leader.column;
}

// Each row's largest rounded product in each panel.
inline void find_peaks(ThreadPool& pool, Rows<const float> x, Norm norm, const Screen& screen,
                       Rows<float> peaks) {
  multiply(pool, x, norm, screen, [&](int first, int rows, int panel, const Floats* sums, int) {
    for (int r = 0; r < rows; ++r, sums += kTileVectors) {
      Floats largest = sums[0];
      for (int v = 1; v < kTileVectors; ++v) largest = max(largest, sums[v]);
      peaks[first + r][panel] = max_of(largest);
    }
  });
}

template <class F>
void find_leaders(ThreadPool& pool, Rows<const float> x, Norm norm, const Packed<F>& exact,
                  const Screen& screen, std::optional<int32_t>* leaders) {
  const std::unique_ptr<float[]> memory(new float[size_t{1} * x.count * screen.panels]);
  const Rows<float> peaks{memory.get(), x.count, screen.panels, screen.panels};
  find_peaks(pool, x, norm, screen, peaks);

  const auto* tiles = pack_inputs(pool, x, norm, exact.format, exact);
  pool.reserve_thread_scratch(sizeof(typename F::Inputs) * exact.groups);
  pool.run(x.count, [&](int row, int thread) {
    auto* alone = reinterpret_cast<typename F::Inputs*>(pool.thread_scratch(thread));
    Squares squares;
    for (int group = 0; group < exact.groups; ++group) {
      const float* values = tiles[row / F::kRows * exact.groups + group].values[row % F::kRows];
      std::copy_n(values, kGroup, alone[group].values[0]);
      Ints codes[kGroup];
      ScreenFormat::round_inputs(values, codes, squares);
    }
    screen.raise_to_ceilings(squares, peaks[row]);
    leaders[row] = find_leader(exact, alone, peaks[row]);
  });
}

// Returns how many rows the screen settled. The others get the whole product.
template <class F>
int screened_argmax(ThreadPool& pool, Rows<const float> x, Norm norm, const Packed<F>& exact,
                    const Screen& screen, int32_t* out) {
  constexpr int kMostRows = 256;  // whose peaks are held at once
  std::vector<std::optional<int32_t>> leaders(x.count);
  for (int first = 0; first < x.count; first += kMostRows) {
    const Rows<const float> some{x[first], std::min(kMostRows, x.count - first), x.width, x.stride};
    find_leaders(pool, some, norm, exact, screen, &leaders[first]);
  }

  std::vector<float> open_rows;
  for (int row = 0; row < x.count; ++row) {
    if (!leaders[row]) open_rows.insert(open_rows.end(), x[row], x[row] + x.width);
  }
  const auto open = static_cast<int>(open_rows.size() / x.width);
  std::vector<int32_t> columns(open);
  linear_argmax(pool, {open_rows.data(), open, x.width, x.width}, norm, exact, columns.data());
  for (int row = 0, next = 0; row < x.count; ++row) out[row] = leaders[row] ? *leaders[row] : columns[next++];
  return x.count - open;
}

// Calls body(exact) if the matrix is of plain floats, as only those have screens.
template <class Body>
void with_floats(const Matrix& matrix, const Body& body) {
  if (matrix.blocks || matrix.gated) return;
  if (matrix.format == Format::float32) body(Packed<FloatFormat<float>>(matrix));
  if (matrix.format == Format::float16) body(Packed<FloatFormat<Half>>(matrix));
  if (matrix.format == Format::bfloat16) body(Packed<FloatFormat<Brain>>(matrix));
}

}  // namespace prefold::PREFOLD_ISA
