// What every operation runs on: one build of the kernels, its threads and its memory.
//
// The operations are in python/operations/. Each checks every argument, then runs without the GIL.
#pragma once

#include <chrono>
#include <map>
#include <optional>

#include "python/owned.h"
#include "runtime/placement.h"

namespace prefold {

inline const Kernels& kernels_named(const std::optional<std::string>& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (!name || kernels->name() == *name) return *kernels;
  }
  throw py::value_error("this processor cannot run " + *name);
}

using Processors = std::vector<std::vector<int>>;
constexpr int kMostProcessors = 1 << 16;

inline const Processors& checked(const Processors& processors, int threads) {
  require(processors.empty() || std::ssize(processors) == threads, "processors",
          "must have a list for each thread");
  for (const auto& own : processors) require_within(own, 0, kMostProcessors, "processors");
  return processors;
}

class Device {
 public:
  Device(int threads, const std::optional<std::string>& instruction_set, const Processors& processors,
         const std::vector<int>& nodes)
      : kernels(kernels_named(instruction_set)),
        pool(threads, checked(processors, threads)),
        arena(nodes),
        nodes_(nodes) {
    require_within(nodes, 0, kMostProcessors, "nodes");
  }

  std::string_view instruction_set() const { return kernels.name(); }

  std::map<std::string, double> seconds() {
    const std::lock_guard lock(mutex_);
    return {seconds_.begin(), seconds_.end()};
  }

  double threaded_seconds() const { return pool.threaded_seconds(); }

  void interleave(const Region& region) const { prefold::interleave(region, nodes_); }

  template <class Body>
  void run(std::string_view kernel, const Body& body) {
    without_gil([&] { timed(kernel, body); });
  }

  // The pool serves one caller at a time.
  template <class Body>
  void without_gil(const Body& body) {
    const py::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    body();
  }

  template <class Body>
  void timed(std::string_view kernel, const Body& body) {
    const auto start = std::chrono::steady_clock::now();
    body();
    seconds_[kernel] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void require_own(const OwnedMatrix& matrix) const {
    require(matrix.packer == &kernels, "matrix", "was packed for another instruction set");
  }

  Rows<const float> inputs_for(const py::array& x, const OwnedMatrix& matrix) const {
    const auto rows = rows_of<const float>(x, "x");
    require_own(matrix);
    require(rows.width == matrix.inputs, "x", "must be as wide as the matrix's inputs");
    return rows;
  }

  // The GIL guards the recycler.
  py::array activations(int rows, int width) {
    struct Loan {
      std::shared_ptr<Recycler> recycler;
      Region region;
      ~Loan() { recycler->give_back(std::move(region)); }
    };
    auto* loan = new Loan{recycler_, recycler_->take(sizeof(float) * rows * width)};
    const py::capsule owner(loan, [](void* ended) { delete static_cast<Loan*>(ended); });
    return py::array_t<float>({rows, width}, reinterpret_cast<float*>(loan->region.data()), owner);
  }

  const Kernels& kernels;
  ThreadPool pool;
  Arena arena;

 private:
  const std::vector<int> nodes_;
  std::shared_ptr<Recycler> recycler_ = std::make_shared<Recycler>();
  std::mutex mutex_;
  std::map<std::string_view, double> seconds_;
};

}  // namespace prefold
