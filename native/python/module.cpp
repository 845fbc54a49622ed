// The pybind11 bindings of the Python module `prefold_native`.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python/operations/attention.h"
#include "python/operations/ceilings.h"
#include "python/operations/encoders.h"
#include "python/operations/experts.h"
#include "python/operations/layers.h"
#include "python/operations/matrices.h"
#include "python/operations/recurrence.h"
#include "python/operations/sampling.h"
#include "python/operations/screen.h"
#include "runtime/extensions.h"

namespace prefold::operations {

using namespace py::literals;

PYBIND11_MODULE(prefold_native, module) {
  module.doc() = "Prefold's CPU kernels, over NumPy arrays.";

  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name());
    return names;
  });

  py::class_<Extension>(module, "Extension")
      .def_property_readonly("ordinary",
                             [](const Extension& extension) { return extension.ordinary->name(); })
      .def("passes_check", &Extension::passes_check);

  module.def("extensions", [] {
    std::map<std::string_view, Extension> found;
    for (const auto& extension : available_extensions()) found.emplace(extension.kernels->name(), extension);
    return found;
  });

  module.def("zeros", &zeros, "rows"_a, "width"_a);

  py::class_<OwnedMatrix>(module, "Matrix")
      .def_readonly("outputs", &OwnedMatrix::outputs)
      .def_readonly("nbytes", &OwnedMatrix::bytes);

  py::class_<OwnedScreen>(module, "Screen").def_property_readonly("nbytes", [](const OwnedScreen& screen) {
    return screen.memory.size();
  });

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

  py::class_<DenseLayer>(module, "DenseLayer")
      .def(py::init(&DenseLayer::checked), "cache"_a, "attention_norm"_a, "qkv"_a, "query_norm"_a,
           "key_norm"_a, "value_norm"_a, "output"_a, "mlp_norm"_a, "gate_up"_a, "down"_a);

  py::class_<Device>(module, "Device")
      .def(py::init<int, const std::optional<std::string>&, const Processors&, const std::vector<int>&>(),
           "threads"_a, "instruction_set"_a = py::none(), "processors"_a = Processors(),
           "nodes"_a = std::vector<int>())
      .def_property_readonly("instruction_set", &Device::instruction_set)
      .def("seconds", &Device::seconds)
      .def("threaded_seconds", &Device::threaded_seconds)
      .def("pack", &pack, "parts"_a, "dtype"_a, "format"_a, "bias"_a = py::none(), "gated"_a = false)
      .def("pack_blocks", &pack_blocks, "parts"_a, "layout"_a, "round_inputs"_a, "bias"_a = py::none(),
           "gated"_a = false)
      .def("stack", &stack, "matrices"_a, "gated"_a = false)
      .def("dequantise", &dequantise, "matrix"_a, "outputs"_a)
      .def("widen", &widen, "table"_a, "dtype"_a, "rows"_a)
      .def("linear", &linear, "x"_a, "matrix"_a, "norm"_a = py::none(), "add_to"_a = py::none())
      .def("linear_argmax", &linear_argmax, "x"_a, "matrix"_a, "norm"_a = py::none())
      .def("screen", &screen, "matrix"_a, "most_bytes"_a)
      .def("screened_argmax", &screened_argmax, "x"_a, "screen"_a, "norm"_a = py::none())
      .def("run_layers", &run_layers, "x"_a, "layers"_a, "angles"_a, "slots"_a, "copy_from"_a, "copy_to"_a,
           "plan"_a)
      .def("angles", &angles, "positions"_a, "frequencies"_a, "scale"_a)
      .def("gather", &gather, "x"_a, "rows"_a)
      .def("scatter_add", &scatter_add, "x"_a, "weights"_a, "rows"_a, "add_to"_a)
      .def("gelu", &gelu, "x"_a)
      .def("interleave", &interleave, "cache"_a)
      .def("touch", &touch, "caches"_a, "end_slot"_a)
      .def("take_rows", &copy_rows<uint8_t>, "caches"_a, "slots"_a, "rows"_a)
      .def("put_rows", &copy_rows<const uint8_t>, "caches"_a, "slots"_a, "rows"_a)
      .def("write_cache", &write_cache, "cache"_a, "qkv"_a, "angles"_a, "slots"_a, "copy_from"_a, "copy_to"_a,
           "query_norm"_a = py::none(), "key_norm"_a = py::none(), "value_norm"_a = py::none())
      .def("rotate", &rotate, "heads"_a, "head_size"_a, "angles"_a, "norm"_a = py::none())
      .def("write_latent", &write_latent, "latent"_a, "rotary"_a, "cache"_a, "slots"_a)
      .def("attend", &attend, "cache"_a, "queries"_a, "positions"_a, "table_starts"_a, "pages"_a,
           "page_size"_a, "first_keys"_a, "scale"_a, "share_prefixes"_a = true, "soft_cap"_a = 0.f,
           "sinks"_a = py::none())
      .def("attend_texts", &attend_texts, "qkv"_a, "lengths"_a, "heads"_a, "kv_heads"_a, "scale"_a,
           "radius"_a = py::none(), "bias"_a = py::none())
      .def("normalise", &normalise, "x"_a, "weight"_a, "epsilon"_a, "bias"_a = py::none(),
           "add_to"_a = py::none())
      .def("activate", &activate, "x"_a, "activation"_a, "gated"_a = false)
      .def("touch_rows", &touch_rows, "arrays"_a, "rows"_a)
      .def("convolve", &convolve, "states"_a, "spans"_a, "x"_a, "taps"_a, "bias"_a, "gates"_a = py::none())
      .def("gated_delta", &gated_delta, "states"_a, "spans"_a, "inputs"_a, "weights"_a, "strengths"_a,
           "length_epsilon"_a)
      .def("mamba2", &mamba2, "states"_a, "spans"_a, "inputs"_a, "weights"_a, "skip"_a)
      .def("sample", &sample, "logits"_a, "draws"_a, "top"_a, "masks"_a = std::vector<py::bytes>(),
           "processed"_a = std::vector<bool>())
      .def("multiply_only", &multiply_only, "format"_a, "rounds"_a)
      .def("read_only", &read_only, "data"_a);
}

}  // namespace prefold::operations
