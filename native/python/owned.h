// The matrices, norms and caches that Python holds, with the memory behind them.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "python/arrays.h"
#include "python/buffers.h"
#include "runtime/memory.h"

namespace prefold {

// Parts of different formats, stacked by outputs. A lone part applies its own gate.
struct OwnedMatrix {
  struct Part : Matrix {
    std::shared_ptr<std::byte> memory;
  };
  std::vector<Part> parts;
  int inputs, outputs;
  bool gated;
  const Kernels* packer;
  size_t bytes;

  bool gates_later() const { return gated && parts.size() > 1; }
};

// A matrix of one part, whose `screen` points to `memory`.
struct OwnedScreen {
  OwnedMatrix matrix;
  Region memory;
};

struct OwnedNorm {
  std::vector<float> weight;
  float epsilon;
};

inline Norm view(const OwnedNorm* norm, int width) {
  if (!norm) return {};
  require(std::ssize(norm->weight) == width, "norm", "must have one weight for each column");
  return {norm->weight.data(), norm->epsilon};
}

struct OwnedCache : LayerCache {
  Region memory;
  int slots;
  size_t touched_bytes = 0;

  void touch(int end_slot) {
    const size_t blocks =
        (static_cast<size_t>(std::clamp(end_slot, 0, slots)) + kBlockSlots - 1) / kBlockSlots;
    const size_t end = blocks * kBlockSlots * heads * head_bytes();
    if (end <= touched_bytes) return;
    touch_pages(memory.data() + touched_bytes, end - touched_bytes);
    touched_bytes = end;
  }

  static CacheType type_named(const std::string& dtype) {
    if (dtype == "k16v8") return CacheType::k16v8;
    require(dtype == "float16" || dtype == "float32", "dtype", "must be float16, float32 or k16v8");
    return dtype == "float16" ? CacheType::float16 : CacheType::float32;
  }

  static size_t slot_bytes(int heads, int head_size, const std::string& dtype) {
    require(heads > 0 && head_size > 0 && head_size % 2 == 0, "a cache", "needs heads of an even size");
    // Keeps a row's width within an int, and a whole cache's bytes within a size_t.
    require(int64_t{heads} * head_size <= 1 << 24, "a cache's heads", "are too large");
    return heads * LayerCache{nullptr, type_named(dtype), heads, head_size}.head_bytes();
  }

  OwnedCache(int slot_count, int head_count, int size, const std::string& dtype)
      : LayerCache{nullptr, type_named(dtype), head_count, size}, slots(slot_count) {
    require(slots > 0, "slots", "must be positive");
    const size_t blocks = (static_cast<size_t>(slots) + kBlockSlots - 1) / kBlockSlots;
    memory = Region(blocks * kBlockSlots * slot_bytes(heads, head_size, dtype));
    data = memory.data();
  }

  // A view of an MLA cache's rows.
  OwnedCache(const py::array& rows, int latent_size)
      : LayerCache{nullptr, rows.itemsize() == sizeof(Half) ? CacheType::float16 : CacheType::float32, 1, 0,
                   latent_size} {
    const Buffer buffer = buffer_of(rows, "rows");
    require(buffer.kind == 'f' && buffer.item_bytes <= 4 && buffer.dimensions == 2 &&
                rows.flags() & py::array::c_style &&
                reinterpret_cast<uintptr_t>(buffer.data) % buffer.item_bytes == 0,
            "rows", "must be a dense [slots, width] of float16 or float32");
    require(buffer.shape[0] <= INT_MAX && buffer.width() <= 1 << 24, "rows", "is too large");
    require(latent > 0 && latent <= buffer.width(), "latent", "must lie within a row");
    data = buffer.data;
    slots = static_cast<int>(buffer.shape[0]);
    head_size = static_cast<int>(buffer.width());
  }
};

// An array over a `Region`. NumPy's own would not start on a cache line.
inline py::array zeros(int rows, int width) {
  require(rows >= 0 && width >= 0, "rows and width", "must not be negative");
  auto* region = new Region(sizeof(float) * rows * width);
  const py::capsule owner(region, [](void* ended) { delete static_cast<Region*>(ended); });
  return py::array_t<float>({rows, width}, reinterpret_cast<float*>(region->data()), owner);
}

inline void require_blocks(const OwnedCache* cache) {
  require(cache && !cache->latent, "caches", "must not hold None, or a latent cache");
}

}  // namespace prefold
