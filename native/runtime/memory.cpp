// Allocates and recycles the kernels' memory, on huge pages where the system has them.
#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>

#include "runtime/placement.h"

namespace prefold {

Region::Region(size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
#ifdef __SANITIZE_ADDRESS__
  // The sanitizer guards the ends of heap blocks, but not those of mappings.
  constexpr std::align_val_t kPage{4096};
  data_.reset(new (kPage) std::byte[bytes](), [](std::byte* data) { operator delete[](data, kPage); });
#else
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  data_.reset(static_cast<std::byte*>(start), [bytes](std::byte* data) { munmap(data, bytes); });
#endif
}

void touch_pages(void* start, size_t bytes) {
  constexpr size_t kSystemPage = 4096;
  for (size_t offset = 0; offset < bytes; offset += kSystemPage)
    __atomic_fetch_or(static_cast<volatile char*>(start) + offset, 0, __ATOMIC_RELAXED);
}

std::shared_ptr<std::byte> Arena::take(size_t bytes) {
  constexpr size_t kRegionBytes = size_t{256} << 20;
  bytes = (bytes + 63) / 64 * 64;
  if (!current_ || used_ + bytes > current_->size()) {
    current_ = std::make_shared<Region>(std::max(bytes, kRegionBytes));
    interleave(*current_, nodes_);
    used_ = 0;
  }
  used_ += bytes;
  return {current_, current_->data() + used_ - bytes};
}

Region Recycler::take(size_t bytes) {
  bytes = std::bit_ceil(std::max<size_t>(bytes, 1 << 16));
  // The newest is the likeliest to be in the processor's cache still.
  const auto fit =
      std::find_if(idle_.rbegin(), idle_.rend(), [&](auto& idle) { return idle.size() == bytes; });
  if (fit == idle_.rend()) return Region(bytes);
  Region region = std::move(*fit);
  idle_.erase(std::next(fit).base());
  return region;
}

}  // namespace prefold
