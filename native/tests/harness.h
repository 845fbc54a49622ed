// What every kernel test needs: registration, checks, seeded numbers and tables.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "kernels.h"

namespace prefold::tests {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr double kRoundoff = 0x1p-24;  // of one float32 operation

// The standard fixes the engine's output but not that of its distributions.
class Random {
 public:
  int below(int end) { return static_cast<int>(engine_() % end); }
  float between(float low, float high) { return low + (high - low) * 0x1p-24f * (engine_() >> 8); }
  float sign() { return below(2) ? 1 : -1; }

  // Roughly normal, with unit variance.
  float bell() {
    float sum = 0;
    for (int i = 0; i < 3; ++i) sum += between(-1, 1);
    return sum;
  }

  std::vector<int32_t> permutation(int count) {
    std::vector<int32_t> order(count);
    for (int i = 0; i < count; ++i) {
      order[i] = i;
      std::swap(order[i], order[below(i + 1)]);
    }
    return order;
  }

 private:
  std::mt19937 engine_{1};
};

// Rows with NaN between them, which spoils the result of a kernel that reads too far.
struct Table {
  static constexpr int kGap = 3;
  int count, width;
  std::vector<float> cells;

  Table(int rows, int columns) : count(rows), width(columns), cells(rows * (columns + kGap), kNaN) {}
  Table(int rows, int columns, Random& random, float spread = 1) : Table(rows, columns) {
    fill([&](int, int) { return spread * random.bell(); });
  }

  template <class Value>
  void fill(const Value& value) {
    for (int r = 0; r < count; ++r) {
      for (int c = 0; c < width; ++c) (*this)[r][c] = static_cast<float>(value(r, c));
    }
  }

  float* operator[](int row) { return cells.data() + row * (width + kGap); }
  const float* operator[](int row) const { return cells.data() + row * (width + kGap); }
  Rows<float> out() { return {cells.data(), count, width, width + kGap}; }
  Rows<const float> in() const { return in(0, count); }
  Rows<const float> in(int first, int rows) const { return {(*this)[first], rows, width, width + kGap}; }
};

// One test's run on one instruction set.
class Test {
 public:
  Test(const Kernels& tested, ThreadPool& threads) : kernels(tested), pool(threads) {}

  const Kernels& kernels;
  ThreadPool& pool;
  Random random;
  long checks = 0, failures = 0;

  // Names the case that the following checks belong to.
  template <class... Parts>
  void describe(const Parts&... parts) {
    std::ostringstream text;
    ((text << parts << ' '), ...);
    case_ = text.str();
  }

  // Fails on NaN.
  void near(const char* what, double actual, double expected, double bound);
  void equal(const char* what, double actual, double expected) { near(what, actual, expected, 0); }
  void holds(const char* what, bool condition) { equal(what, condition, true); }
  void same_bits(const char* what, const float* actual, const float* expected, int count);
  void gaps_untouched(const Table& table);

 private:
  std::string case_;
};

// The kernels that these extend, or null.
const Kernels* ordinary_of(const Kernels& kernels);

bool add_test(const char* name, void (*body)(Test&));

#define PREFOLD_TEST(name)                         \
  void name(Test&);                                \
  const bool name##_added = add_test(#name, name); \
  void name(Test& test)

// The nearest float16, ties to even.
inline double round_to_half(double x) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int last_bit = std::max(std::ilogb(x), -14) - 10;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -last_bit)), last_bit);
  return std::abs(rounded) > 65504 ? x * kInfinity : rounded;
}

inline std::vector<double> normed(const float* row, int width, Norm norm) {
  std::vector<double> values(row, row + width);
  if (!norm.weight) return values;
  double squares = 0;
  for (const double value : values) squares += value * value;
  const double rms = std::sqrt(squares / width + norm.epsilon);
  for (int i = 0; i < width; ++i) values[i] *= norm.weight[i] / rms;
  return values;
}

}  // namespace prefold::tests
