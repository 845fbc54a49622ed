// The Python face of the kernels: checks every argument, then runs without the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "kernels/cache_rows.h"
#include "python/arrays.h"
#include "python/latent_arguments.h"

namespace prefold {
namespace {

using namespace py::literals;

Format format_named(const std::string& name) {
  static const std::map<std::string, Format> formats = {
      {"float32", Format::float32}, {"float16", Format::float16}, {"bfloat16", Format::bfloat16},
      {"int16", Format::int16},     {"int8", Format::int8},       {"int4", Format::int4}};
  require(formats.contains(name), name.c_str(), "is not a number format");
  return formats.at(name);
}

struct OwnedMatrix : Matrix {
  std::shared_ptr<std::byte> memory;
  const Kernels* packer;
  size_t bytes;
};

struct OwnedNorm {
  std::vector<float> weight;
  float epsilon;
};

Norm view(const OwnedNorm* norm, int width) {
  if (!norm) return {};
  require(std::ssize(norm->weight) == width, "norm", "must have one weight for each column");
  return {norm->weight.data(), norm->epsilon};
}

struct OwnedCache : LayerCache {
  Region memory;
  int slots;
  size_t touched_bytes = 0;

  void touch(int end_slot) {
    constexpr size_t kSystemPage = 4096;
    const size_t blocks =
        (static_cast<size_t>(std::clamp(end_slot, 0, slots)) + kBlockSlots - 1) / kBlockSlots;
    const size_t end = blocks * kBlockSlots * slot_bytes(heads, head_size, half ? "float16" : "float32");
    for (; touched_bytes < end; touched_bytes += kSystemPage)
      __atomic_fetch_or(reinterpret_cast<volatile char*>(memory.data() + touched_bytes), 0, __ATOMIC_RELAXED);
  }

  static size_t slot_bytes(int heads, int head_size, const std::string& dtype) {
    require(dtype == "float16" || dtype == "float32", "dtype", "must be float16 or float32");
    require(heads > 0 && head_size > 0 && head_size % 2 == 0, "a cache", "needs heads of an even size");
    // Keeps a row's width within an int, and a whole cache's bytes within a size_t.
    require(int64_t{heads} * head_size <= 1 << 24, "a cache's heads", "are too large");
    return size_t{dtype == "float16" ? 4u : 8u} * heads *
           LayerCache{nullptr, false, heads, head_size}.width();
  }

  OwnedCache(int slot_count, int head_count, int size, const std::string& dtype)
      : LayerCache{nullptr, dtype == "float16", head_count, size}, slots(slot_count) {
    require(slots > 0, "slots", "must be positive");
    const size_t blocks = (static_cast<size_t>(slots) + kBlockSlots - 1) / kBlockSlots;
    memory = Region(blocks * kBlockSlots * slot_bytes(heads, head_size, dtype));
    data = memory.data();
  }

  // A view of a latent cache's rows.
  OwnedCache(const py::array& rows, int latent_size)
      : LayerCache{nullptr, rows.itemsize() == sizeof(Half), 1, 0, latent_size} {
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

void require_blocks(const OwnedCache* cache) {
  require(cache && !cache->latent, "caches", "must not hold None, or a latent cache");
}

// All heads read the same rows. In groups, they spread over the threads and their scores stay small.
int latent_head_groups(int heads) {
  constexpr int kMostHeads = 32;
  int groups = 1;
  while (heads % groups || heads / groups > kMostHeads) ++groups;
  return groups;
}

const Kernels& kernels_named(const std::optional<std::string>& name) {
  for (const Kernels* kernels : available_kernels()) {
    if (!name || kernels->name() == *name) return *kernels;
  }
  throw py::value_error("this processor cannot run " + *name);
}

using DrawTuple = std::tuple<float, int, float, float, float, double, std::vector<int32_t>>;

class Device {
 public:
  Device(int threads, const std::optional<std::string>& instruction_set)
      : kernels_(kernels_named(instruction_set)), pool_(threads) {}

  std::string_view instruction_set() const { return kernels_.name(); }

  std::map<std::string, double> seconds() {
    const std::lock_guard lock(mutex_);
    return {seconds_.begin(), seconds_.end()};
  }

  OwnedMatrix pack(const std::vector<py::array>& parts, const std::string& dtype, const std::string& format,
                   const std::optional<py::array>& bias, bool gated) {
    const Format from = format_named(dtype), to = format_named(format);
    require(from <= Format::bfloat16, "dtype", "must be a float type");
    require(to == from || to > Format::bfloat16, "format", "must be the dtype or an integer format");
    std::vector<const void*> rows;
    int inputs = 0;
    const auto add = [&](auto part) {
      require(rows.empty() || part.width == inputs, "parts", "must have the same width");
      inputs = part.width;
      for (int row = 0; row < part.count; ++row) rows.push_back(part[row]);
    };
    for (const py::array& part : parts) {
      from == Format::float32 ? add(rows_of<const float>(part, "parts"))
                              : add(rows_of<const uint16_t>(part, "parts"));
    }
    require(!rows.empty() && inputs > 0, "parts", "must not be empty");
    require(!gated || (parts.size() == 2 && parts[0].shape(0) == parts[1].shape(0)), "a gated matrix",
            "needs two parts of one shape");
    const auto biases = bias ? span_of<float>(*bias, "bias") : std::span<const float>();
    require(!bias || biases.size() == rows.size(), "bias", "must have one value for each row");

    Matrix matrix{to, inputs, static_cast<int>(rows.size()) / (gated ? 2 : 1), gated};
    const size_t bytes = kernels_.packed_bytes(matrix);
    const auto memory = arena_.take(bytes);
    matrix.packed = memory.get();
    run("pack", [&] { kernels_.pack(pool_, {from, rows, biases.data()}, matrix); });
    return {matrix, memory, &kernels_, bytes};
  }

  py::array linear(const py::array& x, const OwnedMatrix& matrix, const OwnedNorm* norm,
                   const std::optional<py::array>& add_to) {
    const auto rows = inputs_for(x, matrix);
    const Norm scale = view(norm, rows.width);
    const py::array result = add_to ? *add_to : activations(rows.count, matrix.outputs);
    const auto out = rows_of<float>(result, "add_to");
    require(out.count == rows.count && out.width == matrix.outputs, "add_to",
            "must have the shape of the product");
    run("linear", [&] { kernels_.linear(pool_, rows, scale, matrix, out, add_to.has_value()); });
    return result;
  }

  py::array linear_argmax(const py::array& x, const OwnedMatrix& matrix, const OwnedNorm* norm) {
    const auto rows = inputs_for(x, matrix);
    const Norm scale = view(norm, rows.width);
    require(!matrix.gated, "matrix", "must not be gated");
    py::array_t<int32_t> result(rows.count);
    int32_t* out = result.mutable_data();
    run("linear_argmax", [&] { kernels_.linear_argmax(pool_, rows, scale, matrix, out); });
    return result;
  }

  py::array angles(const py::array& positions, const py::array& frequencies, float scale) {
    const auto at = span_of<int32_t>(positions, "positions");
    const auto rates = span_of<float>(frequencies, "frequencies");
    const py::array result = activations(static_cast<int>(at.size()), 2 * static_cast<int>(rates.size()));
    const auto out = rows_of<float>(result, "angles");
    run("angles", [&] {
      pool_.run(out.count, [&](int token, int) {
        for (size_t i = 0; i < rates.size(); ++i) {
          const float angle = static_cast<float>(at[token]) * rates[i];  // rounded, as transformers rounds it
          out[token][i] = std::cos(angle) * scale;
          out[token][rates.size() + i] = std::sin(angle) * scale;
        }
      });
    });
    return result;
  }

  void gelu(const py::array& x) {
    const auto rows = rows_of<float>(x, "x");
    run("gelu", [&] {
      pool_.run(rows.count, [&](int row, int) {
        for (float& value : std::span(rows[row], rows.width))
          value *= 0.5f * (1 + std::erf(value * 0.70710678f));
      });
    });
  }

  // Left to `write_cache`, every thread would wait on the one that faults in a layer's next huge page.
  void touch(const std::vector<OwnedCache*>& caches, int end_slot) {
    std::for_each(caches.begin(), caches.end(), require_blocks);
    run("touch", [&] {
      pool_.run(static_cast<int>(caches.size()), [&](int layer, int) { caches[layer]->touch(end_slot); });
    });
  }

  template <class Byte>
  void copy_rows(const std::vector<OwnedCache*>& caches, const py::array& slots,
                 const std::vector<py::array>& rows) {
    require(caches.size() == rows.size(), "rows", "must have an array for each cache");
    const auto places = span_of<int32_t>(slots, "slots");
    std::vector<Rows<Byte>> layers;
    for (const OwnedCache* cache : caches) {
      require_blocks(cache);
      const auto& layer = layers.emplace_back(rows_of<Byte>(rows[layers.size()], "rows"));
      require(
          layer.count == std::ssize(places) &&
              static_cast<size_t>(layer.width) ==
                  OwnedCache::slot_bytes(cache->heads, cache->head_size, cache->half ? "float16" : "float32"),
          "rows", "must be [slots, slot bytes]");
      require_within(places, 0, cache->slots, "slots");
    }
    run("copy_rows", [&] {
      pool_.run(static_cast<int>(caches.size()),
                [&](int layer, int) { prefold::copy_rows(*caches[layer], places, layers[layer]); });
    });
  }

  void write_cache(OwnedCache& cache, const py::array& qkv, const py::array& angles, const py::array& slots,
                   const py::array& copy_from, const py::array& copy_to, const OwnedNorm* query_norm,
                   const OwnedNorm* key_norm) {
    require_blocks(&cache);
    const auto targets = span_of<int32_t>(slots, "slots");
    const CacheWrite write{rows_of<float>(qkv, "qkv"),
                           rows_of<const float>(angles, "angles"),
                           view(query_norm, cache.head_size),
                           view(key_norm, cache.head_size),
                           targets.data(),
                           span_of<int32_t>(copy_from, "copy_from"),
                           span_of<int32_t>(copy_to, "copy_to")};
    require(write.qkv.width % cache.head_size == 0 && write.qkv.width / cache.head_size > 2 * cache.heads,
            "qkv", "must hold whole heads of queries, keys and values");
    require(write.angles.count == write.qkv.count && write.angles.width == cache.head_size, "angles",
            "must be [tokens, head size]");
    require(std::ssize(targets) == write.qkv.count, "slots", "must have one entry for each token");
    require(write.copy_from.size() == write.copy_to.size(), "copy_from", "must be as long as copy_to");
    require_within(targets, INT_MIN, cache.slots, "slots");
    require_within(write.copy_from, 0, cache.slots, "copy_from");
    require_within(write.copy_to, 0, cache.slots, "copy_to");
    run("write_cache", [&] { kernels_.write_cache(pool_, write, cache); });
  }

  void write_latent(py::handle latent, py::handle rotary, py::handle cache, py::handle slots) {
    const LatentArguments arguments(buffer_in(latent, "latent"), buffer_in(rotary, "rotary"),
                                    buffer_in(cache, "cache"), buffer_in(slots, "slots"));
    run("write_cache", [&] { prefold::write_latent(pool_, arguments.write); });
  }

  py::array attend(const OwnedCache& cache, const py::array& queries, const py::array& positions,
                   const py::array& table_starts, const py::array& pages, int page_size,
                   const std::optional<py::array>& first_keys, float scale, bool share_prefixes) {
    const auto rows = rows_of<const float>(queries, "queries");
    const auto at = span_of<int32_t>(positions, "positions"),
               starts = span_of<int32_t>(table_starts, "table_starts");
    const auto tables = span_of<int32_t>(pages, "pages");
    const auto firsts = first_keys ? span_of<int32_t>(*first_keys, "first_keys") : std::span<const int32_t>();
    require(page_size > 0, "page_size", "must be positive");
    require(rows.width > 0 && rows.width % (cache.heads * cache.head_size) == 0, "queries",
            "must hold the same number of heads for each key head");
    require(std::ssize(at) == rows.count && std::ssize(starts) == rows.count &&
                (!first_keys || firsts.size() == at.size()),
            "positions, first_keys and table_starts", "must have one entry for each query");
    require_within(tables, 0, cache.slots / page_size, "pages");
    require_within(at, 0, 1 << 30, "positions");
    for (int i = 0; i < rows.count; ++i) {
      require(starts[i] >= 0 && int64_t{starts[i]} + at[i] / page_size < std::ssize(tables), "a page table",
              "ends before its query's position");
      require(!first_keys || (firsts[i] >= 0 && firsts[i] <= at[i]), "first_keys",
              "must lie from 0 to positions");
    }
    const int heads = rows.width / cache.head_size;
    const py::array result = activations(rows.count, heads * cache.value_size());
    const auto out = rows_of<float>(result, "out");
    const Attention attention{rows,          at.data(), firsts.data(), starts.data(),
                              tables.data(), page_size, scale,         share_prefixes};
    LayerCache shape = cache;
    if (cache.latent) shape.heads = latent_head_groups(heads);
    run("attend", [&] { kernels_.attend(pool_, attention, shape, out); });
    return result;
  }

  py::tuple sample(const py::array& logits, const std::vector<DrawTuple>& settings, int top,
                   const std::vector<py::bytes>& masks, const std::vector<bool>& processed) {
    const auto rows = rows_of<const float>(logits, "logits");
    require(std::ssize(settings) == rows.count, "draws", "must have one entry for each row");
    require(rows.width > 0 && top >= 0 && top <= rows.width, "top", "must be within the vocabulary");
    std::vector<Draw> draws;
    for (const auto& [temperature, top_k, top_p, min_p, penalty, uniform, seen] : settings) {
      require(temperature >= 0 && std::isfinite(temperature) && top_p >= 0 && top_p <= 1 && min_p <= 1 &&
                  penalty > 0,
              "draws", "has a setting out of range");
      require_within(seen, 0, rows.width, "seen");
      draws.push_back({temperature, top_k, top_p, min_p, penalty, uniform, seen});
    }
    require(masks.empty() || masks.size() == draws.size(), "masks", "must have one entry for each row");
    for (size_t row = 0; row < masks.size(); ++row) {
      const auto allowed = draws[row].allowed = std::string_view(masks[row]);
      require(allowed.empty() || std::ssize(allowed) == rows.width, "a mask",
              "must have a byte for each token");
    }
    require(processed.empty() || processed.size() == draws.size(), "processed",
            "must have one entry for each row");
    for (size_t row = 0; row < processed.size(); ++row) draws[row].processed = processed[row];
    py::array_t<int32_t> tokens(rows.count), top_tokens({rows.count, top});
    py::array_t<float> logprobs(rows.count), top_logprobs({rows.count, top});
    const Choices out{tokens.mutable_data(), logprobs.mutable_data(), rows_of<int32_t>(top_tokens, "top"),
                      rows_of<float>(top_logprobs, "top")};
    run("sample", [&] { kernels_.sample(pool_, rows, draws.data(), out); });
    return py::make_tuple(tokens, logprobs, top_tokens, top_logprobs);
  }

  int64_t multiply_only(const std::string& format, int rounds) {
    const Format numbers = format_named(format);
    std::atomic<int64_t> operations = 0;
    run("ceiling", [&] {
      pool_.run(pool_.size(), [&](int, int) { operations += kernels_.multiply_only(numbers, rounds); });
    });
    return operations;
  }

  void read_only(const py::array& data) {
    const auto bytes = std::as_bytes(span_of<float>(data, "data"));
    const size_t share = bytes.size() / pool_.size();
    run("ceiling", [&] {
      pool_.run(pool_.size(), [&](int task, int) { kernels_.read_only(bytes.subspan(task * share, share)); });
    });
  }

 private:
  template <class Body>
  void run(std::string_view kernel, const Body& body) {
    const py::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    const auto start = std::chrono::steady_clock::now();
    body();
    seconds_[kernel] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Rows<const float> inputs_for(const py::array& x, const OwnedMatrix& matrix) const {
    const auto rows = rows_of<const float>(x, "x");
    require(matrix.packer == &kernels_, "matrix", "was packed for another instruction set");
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

  const Kernels& kernels_;
  ThreadPool pool_;
  Arena arena_;
  std::shared_ptr<Recycler> recycler_ = std::make_shared<Recycler>();
  std::mutex mutex_;
  std::map<std::string_view, double> seconds_;
};

}  // namespace

PYBIND11_MODULE(prefold_native, module) {
  module.doc() = "Prefold's CPU kernels, over NumPy arrays.";

  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name());
    return names;
  });

  py::class_<OwnedMatrix>(module, "Matrix")
      .def_readonly("outputs", &OwnedMatrix::outputs)
      .def_readonly("nbytes", &OwnedMatrix::bytes);

  py::class_<OwnedNorm>(module, "Norm")
      .def(py::init([](const py::array& weight, float epsilon) {
             const auto values = span_of<float>(weight, "weight");
             return OwnedNorm{{values.begin(), values.end()}, epsilon};
           }),
           "weight"_a, "epsilon"_a)
      .def_property_readonly(
          "weight",
          [](const OwnedNorm& norm) { return py::array_t<float>(norm.weight.size(), norm.weight.data()); })
      .def_readonly("epsilon", &OwnedNorm::epsilon);

  py::class_<OwnedCache>(module, "LayerCache")
      .def(py::init<int, int, int, const std::string&>(), "slots"_a, "heads"_a, "head_size"_a, "dtype"_a)
      .def(py::init<const py::array&, int>(), "rows"_a.noconvert(), "latent"_a, py::keep_alive<1, 2>())
      .def_static("slot_bytes", &OwnedCache::slot_bytes, "heads"_a, "head_size"_a, "dtype"_a);

  py::class_<Device>(module, "Device")
      .def(py::init<int, const std::optional<std::string>&>(), "threads"_a, "instruction_set"_a = py::none())
      .def_property_readonly("instruction_set", &Device::instruction_set)
      .def("seconds", &Device::seconds)
      .def("pack", &Device::pack, "parts"_a, "dtype"_a, "format"_a, "bias"_a = py::none(), "gated"_a = false)
      .def("linear", &Device::linear, "x"_a, "matrix"_a, "norm"_a = py::none(), "add_to"_a = py::none())
      .def("linear_argmax", &Device::linear_argmax, "x"_a, "matrix"_a, "norm"_a = py::none())
      .def("angles", &Device::angles, "positions"_a, "frequencies"_a, "scale"_a)
      .def("gelu", &Device::gelu, "x"_a)
      .def("touch", &Device::touch, "caches"_a, "end_slot"_a)
      .def("take_rows", &Device::copy_rows<uint8_t>, "caches"_a, "slots"_a, "rows"_a)
      .def("put_rows", &Device::copy_rows<const uint8_t>, "caches"_a, "slots"_a, "rows"_a)
      .def("write_cache", &Device::write_cache, "cache"_a, "qkv"_a, "angles"_a, "slots"_a, "copy_from"_a,
           "copy_to"_a, "query_norm"_a = py::none(), "key_norm"_a = py::none())
      .def("write_latent", &Device::write_latent, "latent"_a, "rotary"_a, "cache"_a, "slots"_a)
      .def("attend", &Device::attend, "cache"_a, "queries"_a, "positions"_a, "table_starts"_a, "pages"_a,
           "page_size"_a, "first_keys"_a, "scale"_a, "share_prefixes"_a = true)
      .def("sample", &Device::sample, "logits"_a, "draws"_a, "top"_a, "masks"_a = std::vector<py::bytes>(),
           "processed"_a = std::vector<bool>())
      .def("multiply_only", &Device::multiply_only, "format"_a, "rounds"_a)
      .def("read_only", &Device::read_only, "data"_a);
}

}  // namespace prefold
