// An extension is a later instruction, which only some processors of an instruction set have. It brings its
// own integer formats and dot products, with the bits of the ordinary ones, and shares all the other kernels.
#pragma once

#include "kernels/ceiling.h"
#include "kernels/packing.h"

#ifdef PREFOLD_EXTENSION_HEADER
#include PREFOLD_EXTENSION_HEADER
#endif

namespace prefold::PREFOLD_ISA {

#ifndef PREFOLD_EXTENSION_HEADER
struct Extension {
  static constexpr std::string_view kName = PREFOLD_ISA_NAME;
  using Dots = OrdinaryDots;
  using Int16 = IntegerFormat<Int16Codes>;
  using Int8 = IntegerFormat<Int8Codes>;
  using Int4 = IntegerFormat<Int4Codes>;
  static constexpr auto multiply_only = PREFOLD_ISA::multiply_only;
};
#endif

template <class Body>
auto with_extended_format(Format format, const Body& body) {
  if (format == Format::int16) return body(Extension::Int16{});
  if (format == Format::int8) return body(Extension::Int8{});
  if (format == Format::int4) return body(Extension::Int4{});
  return with_format(format, body);
}

}  // namespace prefold::PREFOLD_ISA
