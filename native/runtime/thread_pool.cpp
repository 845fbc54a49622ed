// How the pool's threads wait for work, and steal tasks from each other.
#include "runtime/thread_pool.h"

#include <bit>
#include <chrono>
#include <stdexcept>

#include "runtime/placement.h"

namespace prefold {
namespace {

// Longer than the Python between two kernels, so that threads sleep only between jobs or large steps.
constexpr std::chrono::microseconds kSpinTime{1000};

// Yields now and then, in case the thread that we wait for needs this core.
void relax(unsigned spins) {
  if (spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load();
  for (;;) {
    const auto first = static_cast<int>(seen & 0xffffffff), end = static_cast<int>(seen >> 32);
    if (first >= end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t{1} << 32))) {
      return from_front ? first : end - 1;
    }
  }
}

void grow(Region& region, size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  region = Region(bytes);  // spare room would hide an overrun
#else
  if (region.size() < bytes) region = Region(std::bit_ceil(bytes));
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads, const std::vector<std::vector<int>>& processors)
    : shares_(threads > 0 ? threads : throw std::invalid_argument("threads must be at least 1")) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      threads_.emplace_back(
          [this, thread, own = processors.empty() ? std::vector<int>() : processors.at(thread)] {
            place_thread(own);
            serve(thread);
          });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++round_;
  }
  wake_.notify_all();
  for (auto& thread : threads_) thread.join();
}

std::byte* ThreadPool::shared_scratch(size_t bytes) {
  grow(shared_scratch_, bytes);
  return shared_scratch_.data();
}

void ThreadPool::reserve_thread_scratch(size_t bytes) {
  for (auto& share : shares_) grow(share.scratch, bytes);
}

void ThreadPool::dispatch(int tasks, const void* body, Call call) {
  if (tasks == 1) return call(body, 0, 0);
  const auto start = std::chrono::steady_clock::now();
  if (size() == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
  } else {
    body_ = body;
    call_ = call;
    share_out(tasks);
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  threaded_seconds_ = threaded_seconds_ + spent.count();
}

void ThreadPool::share_out(int tasks) {
  unfinished_ = tasks;
  const auto edge = [&](int thread) { return (static_cast<uint64_t>(tasks) * thread + size() - 1) / size(); };
  for (int thread = 0; thread < size(); ++thread)
    shares_[thread].range = edge(thread) | edge(thread + 1) << 32;
  ++round_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  for (unsigned spins = 1; unfinished_ > 0; ++spins) relax(spins);
}

// A claimed task keeps its round open, so `body_` is read only after a claim.
void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    auto& range = shares_[(thread + offset) % size()].range;
    for (int task; (task = claim(range, offset == 0)) >= 0; ++finished) call_(body_, task, thread);
  }
  if (finished > 0) unfinished_ -= finished;
}

void ThreadPool::serve(int thread) {
  for (uint64_t served = 0; !stopping_;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (unsigned spins = 1; round_ == served; ++spins) {
      relax(spins);
      if (spins % 256 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return round_ != served; });
        --sleepers_;
      }
    }
    served = round_;
    drain(thread);
  }
}

}  // namespace prefold
