cmake_minimum_required(VERSION 3.24)
project(p2pavg LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  binding.cpp engine.cpp layout.cpp module.cpp kernels/portable.cpp)
target_include_directories(_native PRIVATE .)
# Without contraction every variant rounds alike. The next two flags change no result, and let loops vectorise.
target_compile_options(_native PRIVATE
  -O3 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wall -Wextra)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(_native PRIVATE kernels/avx2.cpp)
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  target_compile_definitions(_native PRIVATE P2PAVG_HAVE_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION p2pavg)
