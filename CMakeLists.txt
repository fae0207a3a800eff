cmake_minimum_required(VERSION 3.18)
project(gramfit LANGUAGES NONE)

option(GRAMFIT_KERNEL "Build the compiled CPU kernel" ON)
option(GRAMFIT_LAUNCHER "Build the launcher of the CUDA kernels, which needs no CUDA" ${GRAMFIT_KERNEL})
if(NOT GRAMFIT_KERNEL)
  file(WRITE ${CMAKE_BINARY_DIR}/_omitted.py "\"\"\"Built with GRAMFIT_KERNEL=OFF.\"\"\"\n")
  install(FILES ${CMAKE_BINARY_DIR}/_omitted.py DESTINATION gramfit/_kernels)
  if(NOT GRAMFIT_LAUNCHER)
    return()
  endif()
endif()

enable_language(CXX)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernel needs GCC or Clang; on Windows, set CMAKE_GENERATOR_TOOLSET=ClangCL")
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
# Without build isolation, nanobind may lie anywhere on Python's path.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

if(GRAMFIT_LAUNCHER)
  nanobind_add_module(_launcher NOMINSIZE src/gramfit/_kernels/launcher/module.cpp)
  target_link_libraries(_launcher PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS _launcher LIBRARY DESTINATION gramfit/_kernels)
endif()
if(NOT GRAMFIT_KERNEL)
  return()
endif()

set(cpu ${CMAKE_CURRENT_SOURCE_DIR}/src/gramfit/_kernels/cpu)
nanobind_add_module(_cpu NOMINSIZE ${cpu}/module.cpp ${cpu}/runtime.cpp ${cpu}/thread_limit.cpp
                    ${cpu}/dispatch.cpp ${cpu}/xla.cpp)
target_include_directories(_cpu PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_cpu PRIVATE Threads::Threads)

# The one kernel source, compiled for the instruction set `name`. Sums in pairs of floats depend
# on every rounding, so the compiler may not fuse operations.
function(add_kernel name)
  set(flags -O3 -ffp-contract=off -fno-math-errno ${ARGN})
  if(MSVC)
    list(TRANSFORM flags PREPEND /clang:)
  endif()
  add_library(kernel_${name} OBJECT ${cpu}/kernel.cpp)
  target_compile_definitions(kernel_${name} PRIVATE GF_TARGET=${name})
  target_compile_options(kernel_${name} PRIVATE ${flags})
  target_link_libraries(_cpu PRIVATE kernel_${name})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" GRAMFIT_X86)
check_cxx_symbol_exists(__aarch64__ "" GRAMFIT_ARM)
add_kernel(baseline)
if(GRAMFIT_X86)
  add_kernel(avx2 -mavx2 -mfma)
  add_kernel(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
elseif(GRAMFIT_ARM)
  add_kernel(neon)
endif()

install(TARGETS _cpu LIBRARY DESTINATION gramfit/_kernels)
