// NumPy arrays as the kernels' plain views. Nothing is converted or copied: a mismatch is an error.
#pragma once

#include <pybind11/numpy.h>

#include <climits>
#include <span>
#include <string>

#include "kernels.h"

namespace prefold {

namespace py = pybind11;

inline void require(bool holds, const char* name, const char* complaint) {
  if (!holds) throw py::value_error(std::string(name) + " " + complaint);
}

template <class T>
T* checked_data(const py::array& array, int dimensions, const char* name) {
  const py::dtype wanted = py::dtype::of<std::remove_const_t<T>>();
  if (!array.dtype().equal(wanted) || array.ndim() != dimensions) {
    throw py::type_error(py::str("{} must be {} with {} dimension(s), not {} with {}")
                             .format(name, wanted, dimensions, array.dtype(), array.ndim()));
  }
  const int last = dimensions - 1;
  require(array.shape(0) <= INT_MAX && array.shape(last) <= INT_MAX, name, "is too large");
  require(array.size() == 0 || array.shape(last) == 1 || array.strides(last) == sizeof(T), name,
          "must be contiguous in its last dimension");
  require(
      array.size() == 0 || (reinterpret_cast<uintptr_t>(array.data()) | array.strides(0)) % sizeof(T) == 0,
      name, "must be aligned");
  require(std::is_const_v<T> || array.writeable(), name, "must be writeable");
  return static_cast<T*>(const_cast<void*>(array.data()));
}

template <class T>
std::span<const T> span_of(const py::array& array, const char* name) {
  return {checked_data<const T>(array, 1, name), static_cast<size_t>(array.size())};
}

template <class T>
Rows<T> rows_of(const py::array& array, const char* name) {
  T* data = checked_data<T>(array, 2, name);
  const Rows<T> rows{data, static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1)),
                     array.strides(0) / py::ssize_t{sizeof(T)}};
  require(std::is_const_v<T> || rows.count < 2 || std::abs(rows.stride) >= rows.width, name,
          "must not have overlapping rows");
  return rows;
}

template <class T>
Rows<T> shaped_rows(const py::array& array, int count, int width, const char* name) {
  const Rows<T> rows = rows_of<T>(array, name);
  require(rows.count == count && rows.width == width, name, "has the wrong shape");
  return rows;
}

inline const float* sized_floats(const py::array& array, int size, const char* name) {
  const auto values = span_of<float>(array, name);
  require(std::ssize(values) == size, name, "has the wrong size");
  return values.data();
}

inline void require_within(std::span<const int32_t> values, int64_t low, int64_t end, const char* name) {
  for (const int32_t value : values) {
    if (value < low || value >= end) {
      throw py::index_error(py::str("{} holds {}, outside {} to {}").format(name, value, low, end - 1));
    }
  }
}

}  // namespace prefold
