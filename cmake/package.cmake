# What goes into the wheel, beside the Python packages.
set(DEVGUARD_STAGE "" CACHE PATH "Where `make wheel` has put the prebuilt parts and their licences")
find_package(pybind11 CONFIG REQUIRED)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS bindings/*.cc)
pybind11_add_module(_native NO_EXTRAS ${binding_sources})
set_target_properties(_native PROPERTIES UNITY_BUILD_BATCH_SIZE 20)
# They include Python.h in a way of their own.
set_source_files_properties(bindings/cpython/frames.cc bindings/guard/call_entry.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_native PRIVATE devguard_cupti)
# The module may load before torch, and the system's libstdc++ would then shadow the newer one
# that some builds of torch need. With a C++ runtime of its own, it must not share pybind11's
# state with torch either.
target_link_options(_native PRIVATE -static-libstdc++ -Wl,--gc-sections -Wl,--exclude-libs,ALL
                    "-Wl,--version-script=${PROJECT_SOURCE_DIR}/bindings/module/exports.map")
target_compile_definitions(_native PRIVATE PYBIND11_COMPILER_TYPE="_devguard")

# The same module for .ci/sanitize.
pybind11_add_module(sanitized NO_EXTRAS EXCLUDE_FROM_ALL ${binding_sources})
set_target_properties(sanitized PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY sanitized)
target_compile_definitions(sanitized PRIVATE PYBIND11_COMPILER_TYPE="_devguard")
target_link_libraries(sanitized PRIVATE devguard_asan)

install(TARGETS _native devguard devguard_overlay LIBRARY DESTINATION _devguard)
# These are compiled on the user's machine, for a build of torch that has no prebuilt parts.
install(DIRECTORY guard/abi guard/compat guard/torch guard/simulator DESTINATION _devguard/src/guard)
if(DEVGUARD_STAGE)
  install(DIRECTORY "${DEVGUARD_STAGE}/prebuilt" DESTINATION _devguard)
endif()
include(cmake/licenses.cmake)
