set(DEVGUARD_SOURCES "${CMAKE_BINARY_DIR}/sources" CACHE PATH
    "Where dependencies' sources are kept. Fill it beforehand to build offline.")

# Builds a dependency along with devguard, fetching its source first if it is not there.
function(devguard_add_source name url tag apt_package)
  set(tree "${DEVGUARD_SOURCES}/${name}")
  if(NOT EXISTS "${tree}/CMakeLists.txt")
    message(STATUS "Fetching ${name}")
    execute_process(
      COMMAND sh "${PROJECT_SOURCE_DIR}/cmake/fetch_source.sh" "${tree}" ${url} ${tag} ${apt_package}
      RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "Could not fetch ${name} from ${url} or with apt. Unpack its source in "
                          "DIR/${name} and set CMAKE_ARGS=-DDEVGUARD_SOURCES=DIR.")
    endif()
  endif()
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  add_subdirectory("${tree}" "${CMAKE_BINARY_DIR}/${name}" EXCLUDE_FROM_ALL)
endfunction()

# Never the system's: its static libraries are not position-independent, and its shared ones
# would tie the wheel to this machine.
set(ABSL_PROPAGATE_CXX_STD ON CACHE BOOL "")
set(ABSL_USE_SYSTEM_INCLUDES ON CACHE BOOL "")
devguard_add_source(abseil https://github.com/abseil/abseil-cpp 20240722.0 abseil)

# Its hundred small files spend most of their time on the standard headers, and none is hot.
file(GENERATE OUTPUT standard_headers.cc CONTENT "")
add_library(standard_headers OBJECT "${CMAKE_BINARY_DIR}/standard_headers.cc")
target_precompile_headers(standard_headers PRIVATE <algorithm> <atomic> <chrono> <cmath> <deque>
  <functional> <iostream> <map> <memory> <mutex> <optional> <sstream> <string> <thread> <vector>)
# GCC ignores a precompiled header unless -Wvla is the same in both, and abseil sets it.
set(abseil_options -O1 -w -Wno-vla)
target_compile_options(standard_headers PRIVATE ${abseil_options})
get_property(folders DIRECTORY "${DEVGUARD_SOURCES}/abseil/absl" PROPERTY SUBDIRECTORIES)
foreach(folder IN LISTS folders)
  get_property(libraries DIRECTORY "${folder}" PROPERTY BUILDSYSTEM_TARGETS)
  foreach(library IN LISTS libraries)
    get_target_property(type ${library} TYPE)
    if(type STREQUAL STATIC_LIBRARY)
      target_precompile_headers(${library} REUSE_FROM standard_headers)
      target_compile_options(${library} PRIVATE ${abseil_options})
    endif()
  endforeach()
endforeach()

find_package(nlohmann_json 3.10 QUIET)
if(NOT nlohmann_json_FOUND)
  set(JSON_SystemInclude ON CACHE BOOL "")
  devguard_add_source(json https://github.com/nlohmann/json v3.11.3 nlohmann-json3)
endif()

if(DEVGUARD_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gmock_main)
    devguard_add_source(googletest https://github.com/google/googletest v1.15.2 googletest)
  endif()
endif()

# Only the headers: the library is whichever one torch has loaded. They come from NVIDIA's wheels
# in the build environment, or from a toolkit.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*(p + '/nvidia/cu13/include' for p in sys.path), sep=';', end='')"
  OUTPUT_VARIABLE wheel_includes COMMAND_ERROR_IS_FATAL ANY)
add_library(cupti_headers INTERFACE)
foreach(header cupti_callbacks.h cuda.h crt/host_defines.h)
  unset(folder)
  find_path(folder ${header} NO_CACHE REQUIRED HINTS ${wheel_includes}
            PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include extras/CUPTI/include)
  target_include_directories(cupti_headers SYSTEM INTERFACE "${folder}")
endforeach()
