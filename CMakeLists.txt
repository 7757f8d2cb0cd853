cmake_minimum_required(VERSION 3.24)
project(devguard LANGUAGES C CXX)

option(DEVGUARD_TESTS "Build the C++ tests" OFF)
set(DEVGUARD_LIBTORCH "" CACHE PATH "libtorch's folder, to build the guard for C++ programs")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(APPEND CMAKE_CXX_FLAGS " -ffunction-sections -fdata-sections")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/dependencies.cmake)

# Parsing pybind11 and abseil once for each file would take four times as long.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# GCC 12 reports overlaps in std::string, and unset members of InlinedVector, that are not there.
add_compile_options(-O2 -Wall -Wextra -Wno-missing-field-initializers -fno-plt
                    "$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")
include_directories(${PROJECT_SOURCE_DIR})

set(core_folders base policy fix repair history ordering transfers asserts memory timeline rules advice report process)
list(TRANSFORM core_folders REPLACE "(.+)" "guard/\\1/*.cc" OUTPUT_VARIABLE core_patterns)
file(GLOB core_sources CONFIGURE_DEPENDS ${core_patterns})
add_library(devguard_core STATIC ${core_sources})
target_link_libraries(devguard_core
  PUBLIC absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::inlined_vector
         absl::node_hash_map absl::span absl::statusor absl::str_format absl::strings
  PRIVATE nlohmann_json::nlohmann_json)

file(GLOB cupti_sources CONFIGURE_DEPENDS cupti_hooks/*.cc guard/import_slots/*.cc guard/driver/*.cc
     guard/check_kernel/*.cc)
file(READ guard/check_kernel/kernel.ptx ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS guard/check_kernel/kernel.ptx)
file(CONFIGURE OUTPUT generated/check_kernel_ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"\n" @ONLY)
include_directories(${PROJECT_BINARY_DIR}/generated)
add_library(devguard_cupti STATIC ${cupti_sources})
target_link_libraries(devguard_cupti PUBLIC devguard_core cupti_headers ${CMAKE_DL_LIBS})

# Makes `name`, a copy of the two libraries above under these sanitizers. What links it is
# instrumented too. abseil is not, and NDEBUG_SANITIZER keeps the layout of its containers.
function(devguard_add_instrumented name sanitizers)
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${core_sources} ${cupti_sources})
  target_compile_definitions(${name} PUBLIC NDEBUG_SANITIZER)
  target_compile_options(${name} PUBLIC -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${name} PUBLIC -fsanitize=${sanitizers})
  get_target_property(libraries devguard_core LINK_LIBRARIES)
  target_link_libraries(${name} PUBLIC ${libraries} cupti_headers ${CMAKE_DL_LIBS})
endfunction()
devguard_add_instrumented(devguard_asan address,undefined)
devguard_add_instrumented(devguard_tsan thread)

add_library(devguard SHARED guard/preload/preload.cc)
target_include_directories(devguard SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_options(devguard PRIVATE -fno-exceptions -fno-rtti)
target_link_options(devguard PRIVATE -Wl,--as-needed -Wl,--no-undefined)
target_link_libraries(devguard PRIVATE ${CMAKE_DL_LIBS})

file(GLOB overlay_sources CONFIGURE_DEPENDS guard/overlay/*.cc)
add_library(devguard_overlay SHARED ${overlay_sources})
target_compile_options(devguard_overlay PRIVATE -fno-exceptions -fno-rtti -U_FORTIFY_SOURCE)
target_link_options(devguard_overlay PRIVATE -Wl,--as-needed -Wl,--no-undefined)
target_link_libraries(devguard_overlay PRIVATE ${CMAKE_DL_LIBS})

if(SKBUILD)
  include(cmake/package.cmake)
endif()

if(DEVGUARD_LIBTORCH)
  include(cmake/standalone.cmake)
endif()

if(DEVGUARD_TESTS)
  add_subdirectory(tests/core)
endif()
