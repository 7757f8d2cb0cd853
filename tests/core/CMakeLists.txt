file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cc)

function(devguard_add_tests name core)
  add_executable(${name} EXCLUDE_FROM_ALL ${ARGN})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE ${core} nlohmann_json::nlohmann_json GTest::gmock_main)
endfunction()

devguard_add_tests(core_tests devguard_cupti ${test_sources})
devguard_add_tests(core_tests_asan devguard_asan ${test_sources})
# Those that start threads.
devguard_add_tests(core_tests_tsan devguard_tsan
                   base/locks_test.cc process/concurrency_test.cc timeline/timeline_test.cc)
