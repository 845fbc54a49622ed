// A NumPy array or a DLPack capsule of up to three dimensions, whose number type is known only at run time.
#pragma once

#include <array>

#include "python/arrays.h"

namespace prefold {

struct Buffer {
  const char* name;
  std::byte* data;
  char kind;  // 'i' for a signed integer, 'f' for an IEEE float, 'b' for a bfloat, and else '?'
  int item_bytes;
  bool writeable;
  int dimensions;
  std::array<int64_t, 3> shape{}, strides{};  // strides are in bytes

  int64_t width() const { return shape[dimensions - 1]; }
  bool has_type_of(const Buffer& other) const { return kind == other.kind && item_bytes == other.item_bytes; }
  bool has_dense_rows() const { return width() < 2 || !shape[0] || strides[dimensions - 1] == item_bytes; }

  std::string type_name() const {
    if (kind == '?') return "of another type";
    return (kind == 'i' ? "int" : kind == 'f' ? "float" : "bfloat") + std::to_string(8 * item_bytes);
  }

  std::string shape_name() const {
    std::string text;
    for (int axis = 0; axis < dimensions; ++axis) text += (axis ? ", " : "") + std::to_string(shape[axis]);
    return "[" + text + "]";
  }
};

// The start of what a "dltensor" capsule points to, as the DLPack standard lays it out.
struct DlTensor {
  enum Device : int32_t { kCpu = 1, kPinned = 3 };
  enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };

  std::byte* data;
  Device device;
  int32_t device_number, dimensions;
  Code code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // in items. No strides means dense
  uint64_t byte_offset;
};

inline Buffer buffer_of(const DlTensor& tensor, const char* name) {
  require(tensor.device == DlTensor::kCpu || tensor.device == DlTensor::kPinned, name, "must be on the CPU");
  require(tensor.dimensions >= 1 && tensor.dimensions <= 3, name, "must have 1 to 3 dimensions");
  const char kind = tensor.code == DlTensor::kInt      ? 'i'
                    : tensor.code == DlTensor::kFloat  ? 'f'
                    : tensor.code == DlTensor::kBfloat ? 'b'
                                                       : '?';
  Buffer buffer{name, tensor.data + tensor.byte_offset, kind, tensor.bits / 8, true, tensor.dimensions};
  for (int64_t axis = tensor.dimensions - 1, dense = 1; axis >= 0; dense *= tensor.shape[axis--]) {
    buffer.shape[axis] = tensor.shape[axis];
    buffer.strides[axis] = (tensor.strides ? tensor.strides[axis] : dense) * buffer.item_bytes;
  }
  return buffer;
}

inline Buffer buffer_of(const py::array& array, const char* name) {
  require(array.ndim() >= 1 && array.ndim() <= 3, name, "must have 1 to 3 dimensions");
  const py::dtype type = array.dtype();
  const bool is_plain = (type.kind() == 'i' || type.kind() == 'f') && type.byteorder() != '>';
  const char kind = is_plain ? type.kind() : type.attr("name").cast<std::string>() == "bfloat16" ? 'b' : '?';
  Buffer buffer{name,
                static_cast<std::byte*>(const_cast<void*>(array.data())),
                kind,
                static_cast<int>(type.itemsize()),
                array.writeable(),
                static_cast<int>(array.ndim())};
  std::copy_n(array.shape(), array.ndim(), buffer.shape.begin());
  std::copy_n(array.strides(), array.ndim(), buffer.strides.begin());
  return buffer;
}

inline Buffer buffer_in(py::handle object, const char* name) {
  if (PyCapsule_IsValid(object.ptr(), "dltensor"))
    return buffer_of(*static_cast<const DlTensor*>(PyCapsule_GetPointer(object.ptr(), "dltensor")), name);
  if (!py::isinstance<py::array>(object))
    throw py::type_error(std::string(name) + " must be a torch tensor or a NumPy array");
  return buffer_of(py::reinterpret_borrow<py::array>(object), name);
}

}  // namespace prefold
