// The kernels as Python calls them: each checks every argument, then runs without the GIL.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <optional>
#include <tuple>

#include "kernels/cache_rows.h"
#include "python/attention_arguments.h"
#include "python/block_arguments.h"
#include "python/dense_layer.h"
#include "python/encoder_arguments.h"
#include "python/latent_arguments.h"
#include "python/owned.h"
#include "python/recurrent_arguments.h"

namespace prefold {

inline Format format_named(const std::string& name) {
  static const std::map<std::string, Format> formats = {{"float32", Format::float32},
                                                        {"float16", Format::float16},
                                                        {"bfloat16", Format::bfloat16},
                                                        {"int16", Format::int16},
                                                        {"int8", Format::int8},
                                                        {"int4", Format::int4},
                                                        {"int8_short", Format::int8_short},
                                                        {"int4_short", Format::int4_short}};
  require(formats.contains(name), name.c_str(), "is not a number format");
  return formats.at(name);
}

// In MLA all heads read the same rows. In groups, they spread over the threads and their scores stay small.
inline int latent_head_groups(int heads) {
  constexpr int kMostHeads = 32;
  int groups = 1;
  while (heads % groups || heads / groups > kMostHeads) ++groups;
  return groups;
}

inline const float* biases_for(const std::optional<py::array>& bias, size_t rows) {
  const auto biases = bias ? span_of<float>(*bias, "bias") : std::span<const float>();
  require(!bias || biases.size() == rows, "bias", "must have one value for each row");
  return biases.data();
}

inline const Kernels& kernels_named(const std::optional<std::string>& name) {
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
    const Matrix matrix{to, inputs, static_cast<int>(rows.size()) / (gated ? 2 : 1), gated};
    return packed(matrix, Source{from, rows, biases_for(bias, rows.size())});
  }

  OwnedMatrix pack_blocks(const std::vector<BlockPart>& parts, const BlockLayout& layout, bool round_inputs,
                          const std::optional<py::array>& bias, bool gated) {
    const BlockArguments arguments(parts, layout);
    const int rows = static_cast<int>(arguments.rows.size());
    require(!gated || rows % 2 == 0, "a gated matrix", "needs as many gates as values");
    const bool rounds = round_inputs && arguments.blocks.levels.kind != Levels::e4m3;
    const Matrix matrix{rounds ? Format::int8 : Format::float32, arguments.columns, rows / (gated ? 2 : 1),
                        gated, arguments.blocks};
    return packed(matrix, BlockSource{arguments.rows, arguments.order, biases_for(bias, rows)});
  }

  OwnedMatrix stack(const std::vector<OwnedMatrix>& matrices, bool gated) const {
    require(matrices.size() > 1, "matrices", "must be several");
    OwnedMatrix result{{}, matrices[0].inputs, 0, gated, &kernels_, 0};
    for (const OwnedMatrix& matrix : matrices) {
      require_own(matrix);
      require(matrix.inputs == result.inputs && !matrix.gated, "matrices",
              "must have one width, and no gate");
      result.parts.insert(result.parts.end(), matrix.parts.begin(), matrix.parts.end());
      result.outputs += matrix.outputs;
      result.bytes += matrix.bytes;
    }
    require(!gated || result.outputs % 2 == 0, "a gated matrix", "needs as many gates as values");
    if (gated) result.outputs /= 2;
    return result;
  }

  py::array dequantise(const OwnedMatrix& matrix, const py::array& outputs) {
    require_own(matrix);
    require(matrix.parts.size() == 1 && matrix.parts[0].blocks && !matrix.gated, "matrix",
            "must be blocks of one layout, with no gate");
    const auto chosen = span_of<int32_t>(outputs, "outputs");
    require_within(chosen, 0, matrix.outputs, "outputs");
    const py::array result = activations(static_cast<int>(chosen.size()), matrix.inputs);
    const auto out = rows_of<float>(result, "out");
    run("embed", [&] { kernels_.dequantise(pool_, matrix.parts[0], chosen.data(), out); });
    return result;
  }

  py::array linear(const py::array& x, const OwnedMatrix& matrix, const OwnedNorm* norm,
                   const std::optional<py::array>& add_to) {
    const auto rows = inputs_for(x, matrix);
    const Norm scale = view(norm, rows.width);
    const py::array result = add_to ? *add_to : activations(rows.count, matrix.outputs);
    const auto out = rows_of<float>(result, "add_to");
    require(out.count == rows.count && out.width == matrix.outputs, "add_to",
            "must have the shape of the product");
    const py::array ungated = matrix.gates_later() ? activations(rows.count, 2 * matrix.outputs) : result;
    float* room = rows_of<float>(ungated, "out").data;
    run("linear", [&] { multiply(rows, scale, matrix, out, add_to.has_value(), room); });
    return result;
  }

  py::array linear_argmax(const py::array& x, const OwnedMatrix& matrix, const OwnedNorm* norm) {
    const auto rows = inputs_for(x, matrix);
    const Norm scale = view(norm, rows.width);
    require(!matrix.gated, "matrix", "must not be gated");
    require(matrix.parts.size() == 1, "matrix", "must have one format");
    py::array_t<int32_t> result(rows.count);
    int32_t* out = result.mutable_data();
    run("linear_argmax", [&] { kernels_.linear_argmax(pool_, rows, scale, matrix.parts[0], out); });
    return result;
  }

  std::optional<OwnedScreen> screen(const OwnedMatrix& matrix, size_t most_bytes) {
    require_own(matrix);
    const size_t bytes = matrix.parts.size() == 1 ? kernels_.screen_bytes(matrix.parts[0]) : 0;
    if (bytes == 0 || bytes > most_bytes) return {};
    OwnedScreen result{matrix, Region(bytes)};
    result.matrix.parts[0].screen = result.memory.data();
    run("linear_argmax", [&] { kernels_.pack_screen(pool_, result.matrix.parts[0]); });
    return result;
  }

  std::pair<py::array, int> screened_argmax(const py::array& x, const OwnedScreen& screen,
                                            const OwnedNorm* norm) {
    const auto rows = inputs_for(x, screen.matrix);
    const Norm scale = view(norm, rows.width);
    py::array_t<int32_t> result(rows.count);
    int32_t* out = result.mutable_data();
    int settled = 0;
    run("linear_argmax",
        [&] { settled = kernels_.screened_argmax(pool_, rows, scale, screen.matrix.parts[0], out); });
    return {result, settled};
  }

  void run_layers(const py::array& x, const std::vector<const DenseLayer*>& layers, const py::array& angles,
                  const py::array& slots, const py::array& copy_from, const py::array& copy_to,
                  const AttentionPlan& plan) {
    const auto stream = rows_of<float>(x, "x");
    require(!layers.empty(), "layers", "must not be empty");
    for (const DenseLayer* layer : layers) {
      require(layer && layer->has_shape_of(*layers[0]), "layers", "must have one shape");
      require_own(layer->qkv);
    }
    const DenseLayer& shape = *layers[0];
    require(stream.width == shape.qkv.inputs, "x", "must be as wide as the layers");
    std::vector<py::array> loans;
    const auto borrow = [&](int width) {
      return rows_of<float>(loans.emplace_back(activations(stream.count, width)), "out");
    };
    const Rows<float> qkv = borrow(shape.qkv.outputs), attended = borrow(shape.output.inputs),
                      inner = borrow(shape.down.inputs);
    const bool needs_room =
        std::any_of(layers.begin(), layers.end(), [](auto* layer) { return layer->gate_up.gates_later(); });
    float* room = needs_room ? borrow(2 * inner.width).data : nullptr;
    CacheWrite write = cache_write_of(shape.cache, qkv, angles, slots, copy_from, copy_to);
    const Attention attention =
        attention_of(shape.cache, {qkv.data, qkv.count, attended.width, qkv.stride}, plan);

    run_each(layers, [&](const DenseLayer& layer) {
      const auto linear = [&](Rows<float> in, const OwnedNorm* norm, const OwnedMatrix& matrix,
                              Rows<float> out, bool adds) {
        timed("linear", [&] {
          multiply({in.data, in.count, in.width, in.stride}, view(norm, in.width), matrix, out, adds, room);
        });
      };
      layer.set_norms(write);
      linear(stream, &layer.attention_norm, layer.qkv, qkv, false);
      timed("write_cache", [&] { kernels_.write_cache(pool_, write, layer.cache); });
      timed("attend", [&] { kernels_.attend(pool_, attention, layer.cache, attended); });
      linear(attended, nullptr, layer.output, stream, true);
      linear(stream, &layer.mlp_norm, layer.gate_up, inner, false);
      linear(inner, nullptr, layer.down, stream, true);
    });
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

  py::array gather(const py::array& x, const py::array& rows) {
    const auto from = rows_of<const float>(x, "x");
    const auto chosen = span_of<int32_t>(rows, "rows");
    require_within(chosen, 0, from.count, "rows");
    const py::array result = activations(static_cast<int>(chosen.size()), from.width);
    const auto out = rows_of<float>(result, "out");
    run("route", [&] {
      pool_.run(out.count, [&](int row, int) { std::copy_n(from[chosen[row]], from.width, out[row]); });
    });
    return result;
  }

  void scatter_add(const py::array& x, const py::array& weights, const py::array& rows,
                   const py::array& add_to) {
    const auto from = rows_of<const float>(x, "x");
    const auto factors = span_of<float>(weights, "weights");
    const auto chosen = span_of<int32_t>(rows, "rows");
    const auto out = rows_of<float>(add_to, "add_to");
    require(std::ssize(chosen) == from.count && factors.size() == chosen.size() && from.width == out.width,
            "x", "must be as wide as add_to, with a weight and a place for each row");
    require_within(chosen, 0, out.count, "rows");
    require(std::adjacent_find(chosen.begin(), chosen.end(), std::greater_equal()) == chosen.end(), "rows",
            "must ascend");
    run("route", [&] {
      pool_.run(from.count, [&](int row, int) {
        float* total = out[chosen[row]];
        std::transform(from[row], from[row] + from.width, total, total,
                       [factor = factors[row]](float value, float sum) { return sum + value * factor; });
      });
    });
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
      require(layer.count == std::ssize(places) && layer.width == cache->heads * cache->head_bytes(), "rows",
              "must be [slots, slot bytes]");
      require_within(places, 0, cache->slots, "slots");
    }
    run("copy_rows", [&] {
      pool_.run(static_cast<int>(caches.size()),
                [&](int layer, int) { prefold::copy_rows(*caches[layer], places, layers[layer]); });
    });
  }

  void write_cache(OwnedCache& cache, const py::array& qkv, const py::array& angles, const py::array& slots,
                   const py::array& copy_from, const py::array& copy_to, const OwnedNorm* query_norm,
                   const OwnedNorm* key_norm, const OwnedNorm* value_norm) {
    CacheWrite write = cache_write_of(cache, rows_of<float>(qkv, "qkv"), angles, slots, copy_from, copy_to);
    set_norms(write, cache, query_norm, key_norm, value_norm);
    run("write_cache", [&] { kernels_.write_cache(pool_, write, cache); });
  }

  void rotate(const py::array& heads, int head_size, const py::array& angles, const OwnedNorm* norm) {
    const auto rows = rows_of<float>(heads, "heads");
    require(head_size > 0 && rows.width % head_size == 0, "heads", "must hold whole heads");
    const auto table = angles_for(angles, rows.count, head_size);
    const Norm scale = view(norm, head_size);
    run("write_cache", [&] { kernels_.rotate(pool_, rows, head_size, scale, table); });
  }

  void write_latent(py::handle latent, py::handle rotary, py::handle cache, py::handle slots) {
    const LatentArguments arguments(buffer_in(latent, "latent"), buffer_in(rotary, "rotary"),
                                    buffer_in(cache, "cache"), buffer_in(slots, "slots"));
    run("write_cache", [&] { prefold::write_latent(pool_, arguments.write); });
  }

  py::array attend(const OwnedCache& cache, const py::array& queries, const py::array& positions,
                   const py::array& table_starts, const py::array& pages, int page_size,
                   const std::optional<py::array>& first_keys, float scale, bool share_prefixes,
                   float soft_cap, const std::optional<py::array>& sinks) {
    const auto rows = rows_of<const float>(queries, "queries");
    Attention attention = attention_of(
        cache, rows,
        {positions, table_starts, pages, page_size, first_keys, scale, share_prefixes, soft_cap});
    const int heads = rows.width / cache.head_size;
    const auto sink_scores = sinks ? span_of<float>(*sinks, "sinks") : std::span<const float>();
    require(!sinks || std::ssize(sink_scores) == heads, "sinks", "must have one entry for each query head");
    attention.sinks = sink_scores.data();
    const py::array result = activations(rows.count, heads * cache.value_size());
    const auto out = rows_of<float>(result, "out");
    LayerCache shape = cache;
    if (cache.latent) shape.heads = latent_head_groups(heads);
    run("attend", [&] { kernels_.attend(pool_, attention, shape, out); });
    return result;
  }

  py::array attend_texts(const py::array& qkv, const py::array& lengths, int heads, int kv_heads, float scale,
                         std::optional<int> radius, const std::optional<py::array>& bias) {
    const TextAttention attention = text_attention_of(qkv, lengths, heads, kv_heads, scale, radius, bias);
    const py::array result = activations(attention.qkv.count, heads * attention.head_size);
    const auto out = rows_of<float>(result, "out");
    run("attend", [&] { kernels_.attend_texts(pool_, attention, out); });
    return result;
  }

  py::array normalise(const py::array& x, const py::array& weight, float epsilon,
                      const std::optional<py::array>& bias, const std::optional<py::array>& add_to) {
    const auto rows = rows_of<const float>(x, "x");
    const Norm norm{sized_floats(weight, rows.width, "weight"), epsilon};
    const float* shifts = bias ? sized_floats(*bias, rows.width, "bias") : nullptr;
    const py::array result = add_to ? *add_to : activations(rows.count, rows.width);
    const auto out = shaped_rows<float>(result, rows.count, rows.width, "add_to");
    run("normalise", [&] { kernels_.normalise(pool_, rows, norm, shifts, out, add_to.has_value()); });
    return result;
  }

  void activate(const py::array& x, const std::string& name, bool gated) {
    const auto rows = rows_of<float>(x, "x");
    const Activation activation = activation_named(name);
    require(!gated || rows.width % 2 == 0, "x", "needs as many gates as values");
    run("activate", [&] { kernels_.activate(pool_, rows, activation, gated); });
  }

  // As `touch`, for the pools of recurrent states.
  void touch_rows(const std::vector<py::array>& arrays, const py::array& rows) {
    const auto chosen = span_of<int32_t>(rows, "rows");
    std::vector<Rows<float>> layers;
    for (const py::array& array : arrays)
      require_within(chosen, 0, layers.emplace_back(rows_of<float>(array, "arrays")).count, "rows");
    run("touch", [&] {
      pool_.run(static_cast<int>(layers.size()), [&](int layer, int) {
        for (const int32_t row : chosen) touch_pages(layers[layer][row], layers[layer].width * sizeof(float));
      });
    });
  }

  void convolve(const py::array& states, const py::array& spans, const py::array& x, const py::array& taps,
                const py::array& bias, const std::optional<ArrayPair>& gates) {
    const Convolution layer = convolution_of(x, taps, bias, gates);
    const States slots =
        states_of(states, spans, layer.x.count, int64_t{layer.taps.count - 1} * layer.x.width);
    run("convolve", [&] { kernels_.convolve(pool_, layer, slots); });
  }

  py::array gated_delta(const py::array& states, const py::array& spans, const ScanInputs& inputs,
                        const ScanWeights& weights, const py::array& strengths, float length_epsilon) {
    Scan scan = scan_of(inputs, weights);
    scan.strengths = shaped_rows<const float>(strengths, scan.values.count, scan.heads(), "strengths");
    scan.length_epsilon = length_epsilon;
    return run_scan("gated_delta", scan, states, spans);
  }

  py::array mamba2(const py::array& states, const py::array& spans, const ScanInputs& inputs,
                   const ScanWeights& weights, const py::array& skip) {
    Scan scan = scan_of(inputs, weights);
    scan.skip = sized_floats(skip, scan.heads(), "skip");
    return run_scan("mamba2", scan, states, spans);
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
      require(allowed.empty() || std::ssize(allowed) == (rows.width + 31) / 32 * 4, "a mask",
              "must have a bit for each token, in whole words of 32");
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
    timed(kernel, body);
  }

  // A large model's step takes many seconds, so Python's signal handlers get a turn now and then.
  template <class Body>
  void run_each(const std::vector<const DenseLayer*>& layers, const Body& body) {
    for (auto next = layers.begin(); next != layers.end();) {
      if (PyErr_CheckSignals()) throw py::error_already_set();
      const py::gil_scoped_release release;
      const std::lock_guard lock(mutex_);
      const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
      do body(**next++);
      while (next != layers.end() && std::chrono::steady_clock::now() < until);
    }
  }

  template <class Body>
  void timed(std::string_view kernel, const Body& body) {
    const auto start = std::chrono::steady_clock::now();
    body();
    seconds_[kernel] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // If the matrix `gates_later`, `room` must hold its gates and values.
  void multiply(Rows<const float> x, Norm norm, const OwnedMatrix& matrix, Rows<float> out, bool accumulate,
                float* room) {
    const bool gates_later = matrix.gates_later();
    const Rows<float> all = gates_later ? Rows<float>{room, out.count, 2 * out.width, 2 * out.width} : out;
    for (int first = 0; const Matrix& part : matrix.parts) {
      const Rows<float> own{all.data + first, all.count, part.outputs, all.stride};
      kernels_.linear(pool_, x, norm, part, own, accumulate && !gates_later);
      first += part.outputs;
    }
    if (gates_later) kernels_.gate(pool_, {all.data, all.count, all.width, all.stride}, out, accumulate);
  }

  py::array run_scan(std::string_view kernel, const Scan& scan, const py::array& states,
                     const py::array& spans) {
    const States slots =
        states_of(states, spans, scan.values.count, int64_t{scan.key_size()} * scan.values.width);
    const py::array result = activations(scan.values.count, scan.values.width);
    const auto out = rows_of<float>(result, "out");
    run(kernel, [&] { kernels_.scan(pool_, scan, slots, out); });
    return result;
  }

  template <class AnySource>
  OwnedMatrix packed(Matrix matrix, const AnySource& source) {
    const size_t bytes = kernels_.packed_bytes(matrix);
    const auto memory = arena_.take(bytes);
    matrix.packed = memory.get();
    run("pack", [&] { kernels_.pack(pool_, source, matrix); });
    return {{{matrix, memory}}, matrix.inputs, matrix.outputs, matrix.gated, &kernels_, bytes};
  }

  void require_own(const OwnedMatrix& matrix) const {
    require(matrix.packer == &kernels_, "matrix", "was packed for another instruction set");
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

  const Kernels& kernels_;
  ThreadPool pool_;
  Arena arena_;
  std::shared_ptr<Recycler> recycler_ = std::make_shared<Recycler>();
  std::mutex mutex_;
  std::map<std::string_view, double> seconds_;
};

}  // namespace prefold
