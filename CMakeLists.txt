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

# A module is compiled if a .pxd stands beside its .py. All are linked into one library, from which
# _util/finder.py imports them.
file(GLOB_RECURSE declarations CONFIGURE_DEPENDS RELATIVE "${source_root}" "src/*.pxd")
foreach(declaration IN LISTS declarations)
  string(REGEX REPLACE "\\.pxd$" "" module "${declaration}")
  if(NOT EXISTS "${source_root}/${module}.py")
    continue()
  endif()
  set(generated "${CMAKE_CURRENT_BINARY_DIR}/${module}.c")
  if(module MATCHES "^pinwire/_transport/fabric")
    if(NOT FABRIC_HEADERS)
      continue()
    endif()
    set_property(SOURCE "${generated}" PROPERTY INCLUDE_DIRECTORIES "${FABRIC_HEADERS}")
  endif()
  if(module STREQUAL "pinwire/_coll/kernels")
    # A fused multiply-add would give other bits on processors that have it.
    set_property(SOURCE "${generated}" PROPERTY COMPILE_OPTIONS -fopenmp-simd -ffp-contract=off)
  endif()
  list(APPEND modules "${module}")
  list(APPEND translations "${generated}")

  # Modules in different packages share names, so each initialiser is named after the whole path.
  cmake_path(GET module FILENAME name)
  string(REPLACE "/" "__" initialiser "init/${module}")
  string(REPLACE "/" "." dotted "${module}")
  set_property(SOURCE "${generated}" PROPERTY COMPILE_DEFINITIONS "PyInit_${name}=${initialiser}")
  string(APPEND table "MODULE(\"${dotted}\", ${initialiser})\n")
endforeach()

file(CONFIGURE OUTPUT table/modules.h CONTENT "${table}")
set(entry "${source_root}/pinwire/_util/compiled.c")
set_property(SOURCE "${entry}" PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}/table")

Python_add_library(compiled MODULE WITH_SOABI "${entry}" ${translations})
add_dependencies(compiled translate)
set_target_properties(compiled PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(compiled PRIVATE "${source_root}")
target_compile_definitions(compiled PRIVATE
  CYTHON_NO_PYINIT_EXPORT NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
target_compile_options(compiled PRIVATE -O2 -fno-strict-aliasing -fwrapv -fno-plt)
target_link_libraries(compiled PRIVATE Python::NumPy Threads::Threads)
install(TARGETS compiled DESTINATION pinwire/_util)

# It always runs, and rewrites only the files whose sources have changed.
add_custom_target(translate
  COMMAND Python::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/tools/translate.py"
          "${source_root}" "${CMAKE_CURRENT_BINARY_DIR}" ${modules}
  BYPRODUCTS ${translations}
  VERBATIM)
