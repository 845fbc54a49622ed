// The work-stealing thread pool that runs every kernel.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/memory.h"

namespace prefold {

// Persistent threads and their scratch memory, for one caller at a time. The caller is thread 0.
//
// Each thread starts on its own contiguous share of the tasks, so it can prefetch for its next one, and then
// takes from the far end of the others' shares, so a thread that the system has paused delays nobody.
class ThreadPool {
 public:
  // `processors` is empty, or lists for each thread where it may run. The caller is left where it is.
  explicit ThreadPool(int threads, const std::vector<std::vector<int>>& processors = {});
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for every task and returns when all are done. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body,
             [](const void* f, int task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
  }

  // The time so far in runs of several tasks, which is all that more threads could shorten.
  double threaded_seconds() const { return threaded_seconds_; }

  // Both invalidate what they held before.
  std::byte* shared_scratch(size_t bytes);
  void reserve_thread_scratch(size_t bytes);

  std::byte* thread_scratch(int thread) const { return shares_[thread].scratch.data(); }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // first task in the low half, end in the high half
    Region scratch;
  };

  void dispatch(int tasks, const void* body, Call call);
  void share_out(int tasks);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  Region shared_scratch_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<double> threaded_seconds_{0};
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> round_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> threads_;
};

}  // namespace prefold
