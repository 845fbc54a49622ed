// Number formats by the names that Python gives them.
#pragma once

#include <map>
#include <string>

#include "python/arrays.h"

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

}  // namespace prefold
