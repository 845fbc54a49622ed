// Packs matrices, and multiplies by them.
#pragma once

#include <optional>

#include "python/block_arguments.h"
#include "python/device.h"
#include "python/formats.h"

namespace prefold::operations {

inline const float* biases_for(const std::optional<py::array>& bias, size_t rows) {
  const auto biases = bias ? span_of<float>(*bias, "bias") : std::span<const float>();
  require(!bias || biases.size() == rows, "bias", "must have one value for each row");
  return biases.data();
}

template <class AnySource>
OwnedMatrix packed(Device& device, Matrix matrix, const AnySource& source) {
  const size_t bytes = device.kernels.packed_bytes(matrix);
  const auto memory = device.arena.take(bytes);
  matrix.packed = memory.get();
  device.run("pack", [&] { device.kernels.pack(device.pool, source, matrix); });
  return {{{matrix, memory}}, matrix.inputs, matrix.outputs, matrix.gated, &device.kernels, bytes};
}

inline OwnedMatrix pack(Device& device, const std::vector<py::array>& parts, const std::string& dtype,
                        const std::string& format, const std::optional<py::array>& bias, bool gated) {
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
  return packed(device, matrix, Source{from, rows, biases_for(bias, rows.size())});
}

inline OwnedMatrix pack_blocks(Device& device, const std::vector<BlockPart>& parts, const BlockLayout& layout,
                               bool round_inputs, const std::optional<py::array>& bias, bool gated) {
  const BlockArguments arguments(parts, layout);
  const int rows = static_cast<int>(arguments.rows.size());
  require(!gated || rows % 2 == 0, "a gated matrix", "needs as many gates as values");
  const bool rounds = round_inputs && arguments.blocks.levels.kind != Levels::e4m3;
  const Matrix matrix{rounds ? Format::int8 : Format::float32, arguments.columns, rows / (gated ? 2 : 1),
                      gated, arguments.blocks};
  return packed(device, matrix, BlockSource{arguments.rows, arguments.order, biases_for(bias, rows)});
}

inline OwnedMatrix stack(const Device& device, const std::vector<OwnedMatrix>& matrices, bool gated) {
  require(matrices.size() > 1, "matrices", "must be several");
  OwnedMatrix result{{}, matrices[0].inputs, 0, gated, &device.kernels, 0};
  for (const OwnedMatrix& matrix : matrices) {
    device.require_own(matrix);
    require(matrix.inputs == result.inputs && !matrix.gated, "matrices", "must have one width, and no gate");
    result.parts.insert(result.parts.end(), matrix.parts.begin(), matrix.parts.end());
    result.outputs += matrix.outputs;
    result.bytes += matrix.bytes;
  }
  require(!gated || result.outputs % 2 == 0, "a gated matrix", "needs as many gates as values");
  if (gated) result.outputs /= 2;
  return result;
}

inline py::array dequantise(Device& device, const OwnedMatrix& matrix, const py::array& outputs) {
  device.require_own(matrix);
  require(matrix.parts.size() == 1 && matrix.parts[0].blocks && !matrix.gated, "matrix",
          "must be blocks of one layout, with no gate");
  const auto chosen = span_of<int32_t>(outputs, "outputs");
  require_within(chosen, 0, matrix.outputs, "outputs");
  const py::array result = device.activations(static_cast<int>(chosen.size()), matrix.inputs);
  const auto out = rows_of<float>(result, "out");
  device.run("embed", [&] { device.kernels.dequantise(device.pool, matrix.parts[0], chosen.data(), out); });
  return result;
}

inline py::array widen(Device& device, const py::array& table, const std::string& dtype,
                       const py::array& rows) {
  const Format format = format_named(dtype);
  require(format <= Format::bfloat16, "dtype", "must be a float type");
  const auto chosen = span_of<int32_t>(rows, "rows");
  std::vector<const void*> sources;
  const auto choose = [&](auto all) {
    require_within(chosen, 0, all.count, "rows");
    for (const int32_t row : chosen) sources.push_back(all[row]);
    return all.width;
  };
  const int width = format == Format::float32 ? choose(rows_of<const float>(table, "table"))
                                              : choose(rows_of<const uint16_t>(table, "table"));
  const py::array result = device.activations(static_cast<int>(chosen.size()), width);
  const auto out = rows_of<float>(result, "out");
  device.run("embed", [&] { device.kernels.widen(device.pool, {format, sources, nullptr}, out); });
  return result;
}

// If the matrix `gates_later`, `room` must hold its gates and values.
inline void multiply(Device& device, Rows<const float> x, Norm norm, const OwnedMatrix& matrix,
                     Rows<float> out, bool accumulate, float* room) {
  const bool gates_later = matrix.gates_later();
  const Rows<float> all = gates_later ? Rows<float>{room, out.count, 2 * out.width, 2 * out.width} : out;
  for (int first = 0; const Matrix& part : matrix.parts) {
    const Rows<float> own{all.data + first, all.count, part.outputs, all.stride};
    device.kernels.linear(device.pool, x, norm, part, own, accumulate && !gates_later);
    first += part.outputs;
  }
  if (gates_later)
    device.kernels.gate(device.pool, {all.data, all.count, all.width, all.stride}, out, accumulate);
}

inline py::array linear(Device& device, const py::array& x, const OwnedMatrix& matrix, const OwnedNorm* norm,
                        const std::optional<py::array>& add_to) {
  const auto rows = device.inputs_for(x, matrix);
  const Norm scale = view(norm, rows.width);
  const py::array result = add_to ? *add_to : device.activations(rows.count, matrix.outputs);
  const auto out = rows_of<float>(result, "add_to");
  require(out.count == rows.count && out.width == matrix.outputs, "add_to",
          "must have the shape of the product");
  const py::array ungated =
      matrix.gates_later() ? device.activations(rows.count, 2 * matrix.outputs) : result;
  float* room = rows_of<float>(ungated, "out").data;
  device.run("linear", [&] { multiply(device, rows, scale, matrix, out, add_to.has_value(), room); });
  return result;
}

inline py::array linear_argmax(Device& device, const py::array& x, const OwnedMatrix& matrix,
                               const OwnedNorm* norm) {
  const auto rows = device.inputs_for(x, matrix);
  const Norm scale = view(norm, rows.width);
  require(!matrix.gated, "matrix", "must not be gated");
  require(matrix.parts.size() == 1, "matrix", "must have one format");
  py::array_t<int32_t> result(rows.count);
  int32_t* out = result.mutable_data();
  device.run("linear_argmax",
             [&] { device.kernels.linear_argmax(device.pool, rows, scale, matrix.parts[0], out); });
  return result;
}

}  // namespace prefold::operations
