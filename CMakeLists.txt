cmake_minimum_required(VERSION 4.4)
project(tokenferry VERSION 0.1.0 LANGUAGES CXX)

set(TOKENFERRY_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if nvcc is found")
option(TOKENFERRY_TESTS "Build the C++ tests" OFF)
option(TOKENFERRY_EXAMPLES "Build the C++ examples" OFF)
option(TOKENFERRY_BENCH "Build the benchmark against MPI, for this machine only" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "tokenferry needs Linux, for memfds and futexes, but this is ${CMAKE_SYSTEM_NAME}")
endif()
if(NOT DEFINED tokenferry_OLDEST_GCC)
  set(tokenferry_OLDEST_GCC 16)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS tokenferry_OLDEST_GCC)
  message(FATAL_ERROR "tokenferry needs GCC ${tokenferry_OLDEST_GCC} or later, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_VERSION}. Name another with CXX, in a new build directory")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wall$<SEMICOLON>-Wextra>)

find_package(Threads REQUIRED)
include(cmake/unity.cmake)

# Everything except the CUDA backend, which the tests also build for a simulated GPU.
add_library(tokenferry_core OBJECT
  src/api/dequantize.cpp
  src/api/exchange.cpp
  src/api/heap.cpp
  src/api/layout.cpp
  src/api/lockstep.cpp
  src/api/memory.cpp
  src/api/support.cpp
  src/backend/allocation.cpp
  src/backend/backend.cpp
  src/backend/cpu/cpu_backend.cpp
  src/backend/cpu/executor.cpp
  src/backend/cpu/row_kernels.cpp
  src/backend/cpu/staging_memory.cpp
  src/backend/cpu/thread_pool.cpp
  src/backend/local_executor.cpp
  src/base/array.cpp
  src/base/fork.cpp
  src/base/posix.cpp
  src/bootstrap/agreement.cpp
  src/bootstrap/env.cpp
  src/bootstrap/local_socket.cpp
  src/bootstrap/threads.cpp
  src/exchange/config.cpp
  src/exchange/exchange_impl.cpp
  src/exchange/heap_layout.cpp
  src/exchange/payload_validation.cpp
  src/exchange/prepare_backward.cpp
  src/exchange/prepare_combine.cpp
  src/exchange/prepare_dispatch.cpp
  src/exchange/result_memory.cpp
  src/exchange/round_error.cpp
  src/exchange/round_scheduler.cpp
  src/exchange/route_tables.cpp
  src/exchange/validation.cpp
  src/fault/failure_detector.cpp
  src/fault/peer_error.cpp
  src/fault/status_table.cpp
  src/group/group.cpp
  src/group/group_impl.cpp
  src/group/local_peers.cpp
  src/group/shrink.cpp
  src/group/transport_setup.cpp
  src/heap/host_heap.cpp
  src/heap/host_wait_policy.cpp
  src/memory/cgroup.cpp
  src/memory/fork_snapshot.cpp
  src/memory/mapping.cpp
  src/memory/memory_limits.cpp
  src/memory/page_reclaimer.cpp
  src/memory/pages.cpp
  src/memory/pool.cpp
  src/memory/segment.cpp
  src/moe/placement.cpp
  src/tracing/statistics_writer.cpp
  src/tracing/trace_writer.cpp
  src/transport/connection.cpp
  src/transport/heap_endpoint.cpp
  src/transport/loopback/loopback_transport.cpp
  src/transport/packet_writer.cpp
  src/transport/proxy.cpp
  src/transport/reorder_buffer.cpp
  src/transport/requester.cpp
  src/transport/responder.cpp
  src/transport/ring_server.cpp)
target_compile_definitions(tokenferry_core PRIVATE TOKENFERRY_VERSION="${PROJECT_VERSION}")
# Otherwise position-independent code may not inline its own functions.
target_compile_options(tokenferry_core PRIVATE -fno-semantic-interposition)
# A product that is fused with the addition that rounds it gives other bits.
target_compile_options(tokenferry_core PRIVATE -ffp-contract=off)
target_include_directories(tokenferry_core PUBLIC include src)
target_link_libraries(tokenferry_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(tokenferry STATIC $<TARGET_OBJECTS:tokenferry_core>)
add_library(tokenferry::tokenferry ALIAS tokenferry)
target_compile_features(tokenferry PUBLIC cxx_std_23)
target_include_directories(tokenferry
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(tokenferry PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/highway.cmake)
include(cmake/cuda.cmake)
include(cmake/pmix.cmake)
include(cmake/ucx.cmake)
# Highway includes row_kernels.cpp once per instruction set. The model checker intercepts calls into the others.
group_sources_by_directory(tokenferry_core SEPARATE
  src/backend/cpu/row_kernels.cpp src/backend/cpu/cpu_backend.cpp src/base/posix.cpp
  src/heap/host_wait_policy.cpp src/memory/cgroup.cpp)
group_sources_by_directory(tokenferry)

if(SKBUILD)
  add_subdirectory(python/native)
else()
  include(cmake/install.cmake)
endif()
if(TOKENFERRY_BENCH OR SKBUILD)
  add_subdirectory(bench)
endif()
if(TOKENFERRY_EXAMPLES)
  add_subdirectory(examples)
endif()
if(TOKENFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
