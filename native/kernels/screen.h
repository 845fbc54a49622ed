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

// The same for one row of inputs.
struct RowSquares {
  float values = 0, errors = 0;
};

// A whole group is summed by `dot_small`, which may keep two halves of 16 bits. A half's sum is at most the
// product of the lengths of its 32 weights and inputs, so those are limited. Rounding adds at most 2.83 to
// each, and 152.83 * 213.83 is below 2^15. The weights' offset may wrap a sum, since it is taken off again.
struct ScreenFormat : ShortSums {
  static constexpr float kWeightPeak = 63, kWeightLength = 150, kInputPeak = 127, kInputLength = 211;
  static constexpr float kLeastScale = 0x1p-50f;
  static constexpr int kOffset = 64;

  struct Inputs : ShortSums::Inputs {
    RowSquares squares[kRows];
  };

  // Rounds a group in each lane.
  static void pack_weights(const Floats* values, int vector, Weights& out, Squares& squares) {
    Floats peaks{}, halves[2] = {}, errors{};
    for (int step = 0; step < kSteps; ++step) {
      for (int byte = 0; byte < 4; ++byte) {
        const Floats x = values[HalvedGroup::input_at(step, byte)];
        peaks = max(peaks, abs(x));
        halves[byte / 2] = fma(x, x, halves[byte / 2]);
      }
    }
    const Floats longest = square_root(max(halves[0], halves[1]));
    const Floats scales = max(max(peaks / kWeightPeak, longest / kWeightLength), splat(kLeastScale));
    const Floats factors = 1.f / scales;
    for (int step = 0; step < kSteps; ++step) {
      Bits bytes{};
      for (int byte = 0; byte < 4; ++byte) {
        const Floats x = values[HalvedGroup::input_at(step, byte)];
        const Ints codes = nearest(x * factors);
        const Floats error = x - __builtin_convertvector(codes, Floats) * scales;
        errors = fma(error, error, errors);
        bytes |= (as<Bits>(codes) + kOffset) << 8 * byte;
      }
      write(out.steps[step] + vector * kLanes, bytes);
    }
    store(out.scales + vector * kLanes, scales);
    squares.values += halves[0] + halves[1];
    squares.errors += errors;
  }

  static void pack_inputs(const Floats* values, int row, Inputs& out) {
    const HalvedGroup group(values);
    const float longest = HalfSquares(group).rms() * std::sqrt(kGroup / 2.f);
    const float scale = std::max({max_of(group.peaks()) / kInputPeak, longest / kInputLength, kLeastScale});
    out.put(row, group, scale, kOffset);
    Squares squares;
    for (int v = 0; v < HalvedGroup::kVectors; ++v) {
      const Floats error =
          values[v] - floats_of_byte(read<Ints>(out.steps[row] + v / 4 * kLanes), v % 4) * scale;
      squares.values = fma(values[v], values[v], squares.values);
      squares.errors = fma(error, error, squares.errors);
    }
    out.squares[row] = {sum_of(squares.values), sum_of(squares.errors)};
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
  void raise_to_ceilings(RowSquares row, float* peaks) const {
    const float length = Squares::length(splat(row.values))[0], error = Squares::length(splat(row.errors))[0];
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

// Finds each row's largest rounded product in each panel, and returns the rows' squares.
inline std::vector<RowSquares> find_peaks(ThreadPool& pool, Rows<const float> x, Norm norm,
                                          const Screen& screen, Rows<float> peaks) {
  const auto* tiles =
      multiply(pool, x, norm, screen, [&](int first, int rows, int panel, const Floats* sums, int) {
        for (int r = 0; r < rows; ++r, sums += kTileVectors) {
          Floats largest = sums[0];
          for (int v = 1; v < kTileVectors; ++v) largest = max(largest, sums[v]);
          peaks[first + r][panel] = max_of(largest);
        }
      });
  std::vector<RowSquares> rows(x.count);
  for (int row = 0; row < x.count; ++row) {
    for (int group = 0; group < screen.groups; ++group) {
      const RowSquares part =
          tiles[row / ScreenFormat::kRows * screen.groups + group].squares[row % ScreenFormat::kRows];
      rows[row].values += part.values;
      rows[row].errors += part.errors;
    }
  }
  return rows;
}

template <class F>
void find_leaders(ThreadPool& pool, Rows<const float> x, Norm norm, const Packed<F>& exact,
                  const Screen& screen, std::optional<int32_t>* leaders) {
  const std::unique_ptr<float[]> memory(new float[size_t{1} * x.count * screen.panels]);
  const Rows<float> peaks{memory.get(), x.count, screen.panels, screen.panels};
  const auto squares = find_peaks(pool, x, norm, screen, peaks);

  const auto* tiles = pack_inputs(pool, x, norm, exact.format, exact);
  pool.reserve_thread_scratch(sizeof(typename F::Inputs) * exact.groups);
  pool.run(x.count, [&](int row, int thread) {
    auto* alone = reinterpret_cast<typename F::Inputs*>(pool.thread_scratch(thread));
    for (int group = 0; group < exact.groups; ++group) {
      const float* values = tiles[row / F::kRows * exact.groups + group].values[row % F::kRows];
      std::copy_n(values, kGroup, alone[group].values[0]);
    }
    screen.raise_to_ceilings(squares[row], peaks[row]);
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
