# Adds the CUDA backend to the library, or stubs that report its absence.
set(cuda_sources
  src/backend/cuda/capture.cpp
  src/backend/cuda/cuda_backend.cpp
  src/backend/cuda/cuda_support.cpp
  src/backend/cuda/default_allocator.cpp
  src/backend/cuda/deferred_release.cpp
  src/backend/cuda/device_heap.cpp
  src/backend/cuda/failure_monitor.cpp
  src/backend/cuda/heap_resources.cpp
  src/backend/cuda/host_stepper.cpp
  src/backend/cuda/kernels/exchange_kernels.cu
  src/backend/cuda/kernels/heap_kernel.cu
  src/backend/cuda/memory_block.cpp
  src/backend/cuda/peer_memory.cpp
  src/backend/cuda/round_launch.cpp
  src/backend/cuda/runtime.cpp
  src/backend/cuda/staging.cpp
  src/backend/cuda/stream_order.cpp)

set(tokenferry_WITH_CUDA ${TOKENFERRY_CUDA})
if(TOKENFERRY_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.5 QUIET)
  set(tokenferry_WITH_CUDA ${CUDAToolkit_FOUND})
endif()
if(NOT tokenferry_WITH_CUDA)
  message(STATUS "tokenferry: building without CUDA")
  target_sources(tokenferry PRIVATE src/backend/cuda/no_cuda.cpp)
  return()
endif()

find_package(CUDAToolkit 12.5 REQUIRED)
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# Machine code for each, and the newest as PTX for later GPUs.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  endif()
endif()
# CMake's own report of a host compiler that is too new for nvcc does not say what to do.
set(host_option ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})  # nvcc takes the last, as CMake does
list(TRANSFORM host_option PREPEND -ccbin=)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} ${host_option} -E -x cu /dev/null OUTPUT_QUIET ERROR_VARIABLE nvcc_errors)
if(nvcc_errors MATCHES "unsupported GNU version! ([^!]*)")
  message(FATAL_ERROR "nvcc ${CUDAToolkit_VERSION} says that ${CMAKE_MATCH_1}. Use CUDA 13.4 or later, name an older "
    "compiler for the CUDA files as in CUDAHOSTCXX=g++-12, or build without CUDA: -DTOKENFERRY_CUDA=OFF")
endif()
enable_language(CUDA)
message(STATUS "tokenferry: building with CUDA ${CUDAToolkit_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}. Each "
  "architecture takes minutes: CUDAARCHS=90 chooses one, and -DTOKENFERRY_CUDA=OFF none")
# nvcc has C++23 only from 13.3, so the kernels, and the headers that they include, keep to C++20.
target_compile_features(tokenferry PUBLIC cuda_std_20)

target_sources(tokenferry PRIVATE ${cuda_sources})
# The target was created before enable_language(CUDA), so it lacks these defaults.
set_target_properties(tokenferry PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
# The static runtime looks for the driver only when it is first called, so programs run where there is none.
target_link_libraries(tokenferry PRIVATE CUDA::cudart_static)
target_compile_options(tokenferry PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo --threads=0>)
