// Checks the arguments of the MLA cache write.
#pragma once

#include <vector>

#include "kernels/latent_write.h"
#include "python/buffers.h"

namespace prefold {

class LatentArguments {
 public:
  LatentArguments(const Buffer& latent, const Buffer& rotary, const Buffer& cache, const Buffer& slots) {
    check_types(latent, rotary, cache, slots);
    const int64_t tokens = slots.shape[0];
    require_shape(slots, slots.dimensions == 1, "[tokens]");
    require_shape(latent, latent.dimensions == 2 && latent.shape[0] == tokens,
                  "[tokens, d], with a row for each slot");
    require_shape(rotary,
                  rotary.shape[0] == tokens &&
                      (rotary.dimensions == 2 || (rotary.dimensions == 3 && rotary.shape[1] == 1)),
                  "[tokens, d] or [tokens, 1, d], with a row for each slot");
    require_shape(cache, cache.dimensions == 3 && cache.width() == latent.width() + rotary.width(),
                  "[blocks, block size, width], as wide as latent and rotary together");
    for (const Buffer* each : {&latent, &rotary, &cache})
      require(each->has_dense_rows(), each->name, "must be contiguous in its last dimension");
    require(cache.writeable, "cache", "must be writeable");
    for (const int axis : {0, 1}) {
      require(cache.shape[axis] < 2 || std::abs(cache.strides[axis]) >= cache.width() * cache.item_bytes,
              "cache", "must not have overlapping rows");
    }
    read_slots(slots, cache.shape[0] * cache.shape[1]);
    write = {rows(latent),     rows(rotary),   cache.data, cache.strides[0],
             cache.strides[1], cache.shape[1], slots_};
  }

  LatentArguments(const LatentArguments&) = delete;

  LatentWrite write;

 private:
  static ByteRows rows(const Buffer& buffer) {
    return {buffer.data, buffer.strides[0], static_cast<size_t>(buffer.width() * buffer.item_bytes)};
  }

  static void require_shape(const Buffer& buffer, bool holds, const char* wanted) {
    if (!holds)
      throw py::value_error(buffer.name + (" must be " + (wanted + (", not " + buffer.shape_name()))));
  }

  static void check_types(const Buffer& latent, const Buffer& rotary, const Buffer& cache,
                          const Buffer& slots) {
    if ((cache.kind != 'f' && cache.kind != 'b') || (cache.item_bytes != 2 && cache.item_bytes != 4))
      throw py::type_error("cache must be bfloat16, float16 or float32, and is " + cache.type_name());
    for (const Buffer* source : {&latent, &rotary}) {
      if (!source->has_type_of(cache))
        throw py::type_error(source->name +
                             (" is " + source->type_name() + ", and cache is " + cache.type_name()));
    }
    if (slots.kind != 'i' || slots.item_bytes < 4)
      throw py::type_error("slots must be int32 or int64, and is " + slots.type_name());
  }

  // A copy, so that they cannot change between the check and the write.
  void read_slots(const Buffer& slots, int64_t end) {
    slots_.resize(slots.shape[0]);
    const std::byte* from = slots.data;
    for (int64_t& slot : slots_) {
      int32_t narrow;
      std::memcpy(&narrow, from, sizeof narrow);
      slot = narrow;
      if (slots.item_bytes == sizeof slot) std::memcpy(&slot, from, sizeof slot);
      if (slot >= end)
        throw py::index_error(py::str("slots holds {}, and the cache has {}").format(slot, end));
      from += slots.strides[0];
    }
  }

  std::vector<int64_t> slots_;
};

}  // namespace prefold
