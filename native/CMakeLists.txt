cmake_minimum_required(VERSION 3.20)
project(prefold_native LANGUAGES CXX)

option(PREFOLD_STRICT "Treat warnings as errors" OFF)
option(PREFOLD_TESTS "Build kernel_tests, which checks the kernels against plain references" OFF)
option(PREFOLD_EMULATE_AVX512 "Build the AVX-512 kernels through SIMDe, to test them on AVX2" OFF)
option(PREFOLD_MODEL_EXTENSIONS "Replace AVX-VNNI and AMX by plain models, to test them anywhere" OFF)
set(PREFOLD_INSTRUCTION_SETS "" CACHE STRING "Build only these kernels, which is quicker. Empty builds all")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
include_directories(${PROJECT_SOURCE_DIR})
# Without contraction the source alone decides which products are fused, so every tile shape rounds alike.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno $<$<BOOL:${PREFOLD_STRICT}>:-Werror>)
add_compile_definitions($<$<BOOL:${PREFOLD_MODEL_EXTENSIONS}>:PREFOLD_MODEL_EXTENSIONS>)
find_package(Threads REQUIRED)
include(CheckCXXSourceCompiles)

add_library(runtime OBJECT
  runtime/dispatch.cpp runtime/extensions.cpp runtime/memory.cpp runtime/placement.cpp runtime/thread_pool.cpp)
set(KERNEL_OBJECTS $<TARGET_OBJECTS:runtime>)

function(add_kernels isa)
  if(PREFOLD_INSTRUCTION_SETS AND NOT isa IN_LIST PREFOLD_INSTRUCTION_SETS)
    return()
  endif()
  string(TOUPPER ${isa} name)
  target_compile_definitions(runtime PRIVATE PREFOLD_HAS_${name})
  add_library(${isa} OBJECT kernels/build.cpp)
  target_compile_definitions(${isa} PRIVATE
    PREFOLD_ISA=${isa} PREFOLD_ISA_NAME="${isa}" PREFOLD_ISA_HEADER="simd/${isa}.h")
  target_compile_options(${isa} PRIVATE ${ARGN})
  set(KERNEL_OBJECTS ${KERNEL_OBJECTS} $<TARGET_OBJECTS:${isa}> PARENT_SCOPE)
endfunction()

# An extension is compiled into the kernels that it extends, unless the assembler is too old for its instruction.
function(add_extension isa extension instruction)
  string(TOUPPER PREFOLD_HAS_${extension} has_extension)
  if(TARGET ${isa})
    check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" ${has_extension})
    if(${has_extension})
      target_compile_definitions(runtime PRIVATE ${has_extension})
      target_compile_definitions(${isa} PRIVATE PREFOLD_EXTENSION_HEADER="kernels/extensions/${extension}.h")
    endif()
  endif()
endfunction()

# Oldest first: the linker keeps the first copy of a standard-library function, which then runs everywhere.
add_kernels(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  if(PREFOLD_EMULATE_AVX512)
    add_compile_definitions(PREFOLD_EMULATE_AVX512)
    add_kernels(avx512 -mavx2 -mfma -mf16c -Wno-psabi)
  else()
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  endif()
  add_extension(avx2 avxvnni "{vex} vpdpbusd %ymm0, %ymm1, %ymm2")
  add_extension(avx512 amx "tdpbsud %tmm0, %tmm1, %tmm2")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
  add_extension(neon i8mm [[.arch armv8.6-a+simd+i8mm\\n smmla v0.4s, v1.16b, v2.16b]])
endif()

# A library, so that its objects are linked after those of the program that uses it.
add_library(kernels STATIC ${KERNEL_OBJECTS})
target_link_libraries(kernels PUBLIC Threads::Threads)

if(PREFOLD_TESTS)
  add_executable(kernel_tests
    tests/main.cpp tests/attention.cpp tests/blocks.cpp tests/cache_write.cpp tests/extensions.cpp tests/linear.cpp tests/recurrence.cpp
    tests/sampling.cpp tests/screen.cpp tests/text_encoder.cpp)
  target_link_libraries(kernel_tests PRIVATE kernels)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  # Top-level, so that a checkout's `pipeline` finds the module of an installed wheel.
  pybind11_add_module(prefold_native NO_EXTRAS python/module.cpp)
  target_link_libraries(prefold_native PRIVATE kernels)
  install(TARGETS prefold_native DESTINATION .)
  if(NOT SKBUILD_STATE STREQUAL "editable")
    install(DIRECTORY ../conf DESTINATION pipeline)
  endif()
endif()
