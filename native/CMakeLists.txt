cmake_minimum_required(VERSION 3.24)
project(p2pavg LANGUAGES C CXX)

if(NOT UNIX)
  message(FATAL_ERROR "p2pavg needs a POSIX system with GCC or Clang. On Windows, install it under WSL")
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(libaegis.cmake)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  binding.cpp engine.cpp layout.cpp module.cpp device/host_device.cpp device/pipeline.cpp flow/bindings.cpp
  kernels/portable.cpp outer/bindings.cpp)
target_link_libraries(_native PRIVATE aegis Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(_native PRIVATE .)
# Without contraction every variant rounds alike. The next two flags change no result, and let loops vectorise.
target_compile_options(_native PRIVATE
  -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wall -Wextra
  $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(_native PRIVATE kernels/avx2.cpp)
  set_source_files_properties(kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  target_compile_definitions(_native PRIVATE P2PAVG_HAVE_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION p2pavg)

# P2PAVG_CUDA is AUTO (build the CUDA library if nvcc can), ON (fail if it can't) or OFF. CUDACXX picks an nvcc.
string(TOUPPER "$ENV{P2PAVG_CUDA}" cuda)
if(NOT cuda MATCHES "^(AUTO|ON|OFF|)$")
  message(FATAL_ERROR "P2PAVG_CUDA must be AUTO, ON or OFF, not '$ENV{P2PAVG_CUDA}'")
endif()
string(COMPARE EQUAL "${cuda}" ON cuda_required)
if(DEFINED ENV{CUDACXX})
  set(nvcc "$ENV{CUDACXX}")
else()
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()

if(nvcc AND NOT cuda STREQUAL OFF)
  set(library "${CMAKE_CURRENT_BINARY_DIR}/libp2pavg_cuda.so")
  file(GLOB headers CONFIGURE_DEPENDS kernels/*.h)
  add_custom_command(OUTPUT "${library}"
    COMMAND "${CMAKE_COMMAND}" "-DNVCC=${nvcc}" "-DCXX=${CMAKE_CXX_COMPILER}" "-DOUTPUT=${library}"
            "-DSOURCE_DIR=${CMAKE_CURRENT_SOURCE_DIR}" "-DREQUIRED=${cuda_required}"
            -P "${CMAKE_CURRENT_SOURCE_DIR}/build_cuda.cmake"
    DEPENDS build_cuda.cmake device/cuda_device.cu device/device.h ${headers}
    VERBATIM)
  add_custom_target(cuda_library ALL DEPENDS "${library}")
  install(PROGRAMS "${library}" DESTINATION p2pavg OPTIONAL)
elseif(cuda_required)
  message(FATAL_ERROR "P2PAVG_CUDA=ON, but nvcc was not found. Put it on PATH, or set CUDA_HOME or CUDACXX")
endif()
