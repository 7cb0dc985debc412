cmake_minimum_required(VERSION 3.21)
project(pinwire LANGUAGES C)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "pinwire runs on Linux only")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
if(CMAKE_CROSSCOMPILING)
  set(Python_SOABI "${SKBUILD_SOABI}")  # the target's, and not that of the interpreter found above
endif()

# libfabric is loaded at run time, so only its headers are needed, and only for that transport.
find_path(FABRIC_HEADERS rdma/fi_rma.h NO_CACHE)
if(NOT FABRIC_HEADERS)
  message(STATUS "libfabric's headers were not found: building without the fabric transport")
endif()

set(source_root "${CMAKE_CURRENT_SOURCE_DIR}/src")

# A module is compiled if a .pxd stands beside its .py.
file(GLOB_RECURSE declarations CONFIGURE_DEPENDS RELATIVE "${source_root}" "src/*.pxd")
foreach(declaration IN LISTS declarations)
  string(REGEX REPLACE "\\.pxd$" "" module "${declaration}")
  if(NOT EXISTS "${source_root}/${module}.py")
    continue()
  endif()
  cmake_path(GET module PARENT_PATH package)
  set(headers "")
  if(package MATCHES "^pinwire/_transport/fabric")
    if(NOT FABRIC_HEADERS)
      continue()
    endif()
    set(headers "${FABRIC_HEADERS}")
  endif()
  cmake_path(GET module FILENAME name)
  string(REPLACE "/" "." target "${module}")
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/${module}.c")
  list(APPEND modules "${module}")
  list(APPEND translations "${generated}")

  Python_add_library(${target} MODULE WITH_SOABI "${generated}")
  add_dependencies(${target} translate)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME "${name}"
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${package}"
    C_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE "${source_root}" ${headers})
  target_compile_definitions(${target} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
  target_compile_options(${target} PRIVATE -O2 -fno-strict-aliasing -fwrapv -fno-plt)
  if(module STREQUAL "pinwire/_coll/kernels")
    # A fused multiply-add would give other bits on processors that have it.
    target_compile_options(${target} PRIVATE -fopenmp-simd -ffp-contract=off)
  endif()
  target_link_libraries(${target} PRIVATE Python::NumPy Threads::Threads)
  install(TARGETS ${target} DESTINATION "${package}")
endforeach()

# It always runs, and rewrites only the files whose sources have changed.
add_custom_target(translate
  COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/tools/translate.py"
          "${source_root}" "${CMAKE_CURRENT_BINARY_DIR}" ${modules}
  BYPRODUCTS ${translations}
  VERBATIM)
