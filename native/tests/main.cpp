// Usage: kernel_tests [instruction set]...   With none named, tests all that this processor can run.
//        kernel_tests --list                 Names them, and any extension that fails its check.
//        kernel_tests --list-broken          The same with a fault in the models of extensions.
#include <algorithm>
#include <cstdio>
#include <map>

#include "runtime/extensions.h"
#include "tests/harness.h"

namespace prefold::tests {
namespace {

constexpr int kMostReports = 5;

auto& registry() {
  static std::map<std::string, void (*)(Test&)> tests;
  return tests;
}

bool passes(const Kernels& kernels) {
  const std::string isa(kernels.name());
  ThreadPool pool(2);
  bool all = true;
  for (const auto& [name, body] : registry()) {
    // An extension need only give the bits of its ordinary kernels, which have the other tests.
    if (name.starts_with("extension_") != (ordinary_of(kernels) != nullptr)) continue;
    Test test(kernels, pool);
    body(test);
    const bool passed = test.checks > 0 && test.failures == 0;
    std::printf("%-4s %s %s: %ld of %ld checks\n", passed ? "ok" : "FAIL", isa.c_str(), name.c_str(),
                test.checks - test.failures, test.checks);
    std::fflush(stdout);
    all &= passed;
  }
  std::printf("%s %s\n", all ? "passed" : "failed", isa.c_str());
  return all;
}

void list() {
  for (const Kernels* kernels : available_kernels()) std::puts(std::string(kernels->name()).c_str());
  for (const auto& extension : available_extensions()) {
    if (!extension.passes_check())
      std::printf("%s disagrees\n", std::string(extension.kernels->name()).c_str());
  }
}

}  // namespace

const Kernels* ordinary_of(const Kernels& kernels) {
  for (const auto& extension : available_extensions()) {
    if (extension.kernels == &kernels) return extension.ordinary;
  }
  return nullptr;
}

bool add_test(const char* name, void (*body)(Test&)) { return registry().emplace(name, body).second; }

void Test::near(const char* what, double actual, double expected, double bound) {
  ++checks;
  if (actual == expected || std::abs(actual - expected) <= bound) return;
  if (++failures > kMostReports) return;
  std::printf("  %s%s: got %.9g, expected %.9g within %.3g\n", case_.c_str(), what, actual, expected, bound);
}

void Test::same_bits(const char* what, const float* actual, const float* expected, int count) {
  for (int i = 0; i < count; ++i) {
    equal(what, std::bit_cast<uint32_t>(actual[i]), std::bit_cast<uint32_t>(expected[i]));
  }
}

void Test::gaps_untouched(const Table& table) {
  for (int row = 0; row < table.count; ++row) {
    for (int i = 0; i < Table::kGap; ++i) same_bits("past the row", table[row] + table.width + i, &kNaN, 1);
  }
}

}  // namespace prefold::tests

int main(int argc, char** argv) {
  if (const std::string_view mode = argc == 2 ? argv[1] : ""; mode.starts_with("--list")) {
    prefold::models_are_broken = mode == "--list-broken";
    prefold::tests::list();
    return 0;
  }
  const auto available = prefold::available_kernels();
  auto chosen = argc > 1 ? decltype(available){} : available;
  for (int i = 1; i < argc; ++i) {
    const auto named = [&](const prefold::Kernels* kernels) { return kernels->name() == argv[i]; };
    const auto found = std::find_if(available.begin(), available.end(), named);
    if (found == available.end()) {
      std::fprintf(stderr, "this build or processor cannot run %s\n", argv[i]);
      return 2;
    }
    chosen.push_back(*found);
  }
#ifdef PREFOLD_EMULATE_AVX512
  std::puts("avx512 is emulated");
#endif
  bool all = true;
  for (const prefold::Kernels* kernels : chosen) all &= prefold::tests::passes(*kernels);
  return all ? 0 : 1;
}
