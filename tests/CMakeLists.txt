option(TOKENFERRY_SIMULATED_GPU "Test the CUDA backend on a simulated GPU; not with sanitizers" ON)
# `reordering` and `mixed` cycle through host topologies, among them those of `loopback` and `ucx`, so slow builds
# run only those two. ThreadSanitizer cannot see the locks of UCX.
set(TOKENFERRY_TEST_PATHS loopback reordering ucx mixed CACHE STRING "The paths over which to repeat the suite")

find_package(GTest REQUIRED)
include(GoogleTest)

function(configure_test_target target)
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/cpp)
  target_link_libraries(${target} PRIVATE GTest::gmock)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)  # compiles faster
  group_sources_by_directory(${target})
endfunction()

# The expected values, which would take most of the suite's time under a sanitizer.
add_library(reference STATIC cpp/support/reference.cpp)
set_target_properties(reference PROPERTIES UNITY_BUILD OFF)
target_compile_options(reference PRIVATE -O2 -ffp-contract=off -fno-sanitize=all)

# The conformance suite is compiled once and linked with each backend's implementation of support/device.hpp.
add_library(conformance_suite OBJECT
  cpp/conformance/allocator_test.cpp
  cpp/conformance/async_test.cpp
  cpp/conformance/atomics_test.cpp
  cpp/conformance/faults_test.cpp
  cpp/conformance/heap_test.cpp
  cpp/conformance/layout_test.cpp
  cpp/conformance/masking_test.cpp
  cpp/conformance/options_test.cpp
  cpp/conformance/protocol_test.cpp
  cpp/conformance/quantize_and_capacity_test.cpp
  cpp/conformance/random_jobs_test.cpp
  cpp/conformance/shrink_test.cpp
  cpp/conformance/statistics_test.cpp
  cpp/conformance/transfers_test.cpp
  cpp/support/main.cpp
  cpp/support/paths.cpp
  cpp/support/reordering_transport.cpp)
configure_test_target(conformance_suite)
target_compile_options(conformance_suite PRIVATE -fno-sanitize=undefined)  # it would double the time to compile
set(cpu_tests
  cpp/support/cpu_device.cpp
  cpp/unit/cgroup_test.cpp
  cpp/unit/epoch_test.cpp
  cpp/unit/failure_detector_test.cpp
  cpp/unit/json_test.cpp
  cpp/unit/numbers_test.cpp
  cpp/unit/pool_test.cpp
  cpp/unit/proxy_test.cpp
  cpp/unit/row_kernels_test.cpp
  cpp/unit/transport_config_test.cpp
  cpp/unit/xscale_test.cpp)
set(gpu_tests
  cpp/cuda/errors_test.cpp
  cpp/cuda/kernel_calls_test.cu
  cpp/cuda/peers_test.cu
  cpp/cuda/processes_test.cpp
  cpp/cuda/streams_test.cpp
  cpp/support/cuda_device.cpp)

function(add_test_program name library)
  add_executable(${name} ${ARGN})
  configure_test_target(${name})
  target_link_libraries(${name} PRIVATE conformance_suite reference ${library})
  gtest_discover_tests(${name} TEST_PREFIX ${name}/ DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

# Runs a program's tests again over the paths of cpp/support/paths.hpp that follow.
function(add_path_tests name)
  foreach(path IN LISTS ARGN)
    foreach(shard 0 1)
      add_test(NAME ${name}/over/${path}/${shard} COMMAND ${name} --path=${path})
      set_tests_properties(${name}/over/${path}/${shard} PROPERTIES TIMEOUT 900 COST 60
        ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${shard}" SKIP_REGULAR_EXPRESSION "there is no GPU")
    endforeach()
  endforeach()
endfunction()

if(TOKENFERRY_SIMULATED_GPU)
  add_subdirectory(simulated_gpu)
endif()

add_test_program(cpu-tests tokenferry ${cpu_tests})
add_path_tests(cpu-tests ${TOKENFERRY_TEST_PATHS})

# The tests that depend on the instruction set, without the rest of the library: quick to cross-build.
add_library(row_kernels OBJECT EXCLUDE_FROM_ALL ../src/backend/cpu/row_kernels.cpp)
set_target_properties(row_kernels PROPERTIES UNITY_BUILD OFF)
target_compile_options(row_kernels PRIVATE $<TARGET_PROPERTY:tokenferry_core,COMPILE_OPTIONS>)
target_include_directories(row_kernels PUBLIC ../include ../src cpp)
target_link_libraries(row_kernels PUBLIC tokenferry_highway)
add_executable(row-tests EXCLUDE_FROM_ALL cpp/unit/numbers_test.cpp cpp/unit/row_kernels_test.cpp)
group_sources_by_directory(row-tests)
target_compile_options(row-tests PRIVATE -O1)
target_link_libraries(row-tests PRIVATE reference row_kernels GTest::gmock_main)
add_custom_target(run-row-tests COMMAND row-tests --gtest_brief=1)

# Not under the sanitizers, whose own threads and memory it would count.
if(CMAKE_BUILD_TYPE STREQUAL Release)
  add_subdirectory(stress)
endif()

if(tokenferry_WITH_CUDA)
  add_test_program(gpu-tests "tokenferry;CUDA::cudart_static" ${gpu_tests})
  add_path_tests(gpu-tests ${TOKENFERRY_TEST_PATHS})
endif()

# It replaces malloc and switches stacks, which the sanitizers would not follow.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize" AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(model_checker)
endif()
