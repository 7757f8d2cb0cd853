# The guard for C++ programs, built against the libtorch that they use.
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${DEVGUARD_LIBTORCH}/include")
foreach(name c10 torch_cpu)
  unset(library)
  find_library(library ${name} PATHS "${DEVGUARD_LIBTORCH}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)
  target_link_libraries(libtorch INTERFACE "${library}")
endforeach()

file(GLOB standalone_sources CONFIGURE_DEPENDS guard/standalone/*.cc guard/torch/*.cc guard/simulator/*.cc)
add_library(devguard_libtorch SHARED ${standalone_sources})
target_link_libraries(devguard_libtorch PRIVATE devguard_core libtorch ${CMAKE_DL_LIBS})
target_link_options(devguard_libtorch PRIVATE -Wl,--gc-sections -Wl,--exclude-libs,ALL)

# `make cpp` builds it in the wheel's folder, but it is no part of the wheel.
set_target_properties(devguard_libtorch PROPERTIES EXCLUDE_FROM_ALL "$<BOOL:${SKBUILD}>")

include(GNUInstallDirs)
install(TARGETS devguard devguard_libtorch LIBRARY COMPONENT standalone EXCLUDE_FROM_ALL)

add_executable(mixed_devices EXCLUDE_FROM_ALL examples/mixed_devices.cc)
target_compile_options(mixed_devices PRIVATE -g1 -O1)
target_link_libraries(mixed_devices PRIVATE libtorch)
# Nothing names a symbol of it, but it registers the CUDA kernels.
find_library(torch_cuda torch_cuda PATHS "${DEVGUARD_LIBTORCH}/lib" NO_DEFAULT_PATH)
if(torch_cuda)
  target_link_libraries(mixed_devices PRIVATE -Wl,--no-as-needed "${torch_cuda}" -Wl,--allow-shlib-undefined)
endif()
