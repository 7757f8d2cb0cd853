file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)
set(test_libraries nlohmann_json::nlohmann_json GTest::gmock_main)

add_executable(core_tests ${test_sources})
target_compile_options(core_tests PRIVATE -O0)
target_link_libraries(core_tests PRIVATE devguard_cupti ${test_libraries})
add_test(NAME core_tests COMMAND core_tests)

# The same tests with the code under test instrumented. abseil is not, and NDEBUG_SANITIZER keeps
# the layout of its containers as it was built.
get_target_property(core_libraries devguard_core LINK_LIBRARIES)
foreach(sanitizers address,undefined thread)
  string(REPLACE "," "_" name "core_tests_${sanitizers}")
  add_executable(${name} EXCLUDE_FROM_ALL ${core_sources} ${cupti_sources} ${test_sources})
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  target_compile_definitions(${name} PRIVATE NDEBUG_SANITIZER)
  target_compile_options(${name} PRIVATE -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE ${core_libraries} cupti_headers ${test_libraries})
endforeach()
